#include "io/torch_layout.h"

#include "layers/layers.h"

#include <stdlib.h>
#include <string.h>

static bool is_flat(const node *n) { return n->shape.rank == 1 && n->shape.dims[0] != WICK_VARIABLE; }
static bool reshapes(const node *n) { return n->type == &flatten_layer || n->type == &reshape_layer; }

static const parameter *first_parameter(const wick_graph *graph, const node *n) {
    return n->parameter_count ? &graph->parameters.items[n->first_parameter] : NULL;
}

/* As a dense layer does, whose outputs have nothing to do with the order of its inputs. */
static bool mixes_columns(const wick_graph *graph, const node *n) {
    return n->parameter_count && first_parameter(graph, n)->shape.rank > 1;
}

static bool reads_images(const wick_graph *graph, const node *n) {
    return (n->parameter_count && first_parameter(graph, n)->taps) || n->type == &maxpool_layer ||
           n->type == &avgpool_layer || n->type == &global_avgpool_layer || n->type == &upsample_layer;
}

static bool keeps_axes(const wick_graph *graph, const node *n) { return !reshapes(n) && !mixes_columns(graph, n); }

/* An input of three axes is an image, and so is what goes into or comes out of a layer for images or signals. */
static void find_images(const wick_graph *graph, node_order *orders) {
    for (int index = graph->nodes.count - 1; index >= 0; index--) {
        const node *n = node_at(graph, index);
        bool passes_back = reads_images(graph, n) || (orders[index].is_image && keeps_axes(graph, n));
        for (int i = 0; passes_back && i < n->input_count; i++) orders[n->inputs[i]].is_image = true;
    }
    for (int index = 0; index < graph->nodes.count; index++) {
        const node *n = node_at(graph, index);
        bool is_image = orders[index].is_image || reads_images(graph, n) || (!n->input_count && n->shape.rank == 3);
        for (int i = 0; keeps_axes(graph, n) && i < n->input_count; i++) is_image |= orders[n->inputs[i]].is_image;
        orders[index].is_image = is_image && n->shape.rank > 1;
    }
}

static int root_of(const node_order *orders, int index) {
    while (orders[index].parent != index) index = orders[index].parent;
    return index;
}

static void join_sets(const wick_graph *graph, node_order *orders) {
    for (int index = 0; index < graph->nodes.count; index++) {
        const node *n = node_at(graph, index);
        orders[index].parent = index;
        orders[index].image = orders[index].concat = -1;
        for (int i = 0; is_flat(n) && !mixes_columns(graph, n) && i < n->input_count; i++) {
            const node *input = node_at(graph, n->inputs[i]);
            int a = root_of(orders, index), b = root_of(orders, n->inputs[i]);
            if (is_flat(input) && shapes_agree(&input->shape, &n->shape))
                orders[larger(a, b)].parent = (int)smaller(a, b);
        }
    }
}

static wick_status note_flat_form(const wick_graph *graph, node_order *orders, int flat, int image) {
    const node *n = node_at(graph, image);
    if (!is_flat(node_at(graph, flat)) || !orders[image].is_image || shape_size(&n->shape) == WICK_VARIABLE)
        return WICK_OK;
    int *known = &orders[root_of(orders, flat)].image;
    if (*known < 0) *known = image;
    if (shape_last(&node_at(graph, *known)->shape) == shape_last(&n->shape)) return WICK_OK;
    return REFUSE("'%s' is a flat form of both '%s' and '%s', whose channels differ, so no order of the weights gives "
                  "PyTorch's result; see \"channels_last\" in the map",
                  node_at(graph, flat)->name, node_at(graph, *known)->name, n->name);
}

wick_status torch_find_orders(const wick_graph *graph, node_order *orders) {
    find_images(graph, orders);
    join_sets(graph, orders);
    for (int index = 0; index < graph->nodes.count; index++) {
        const node *n = node_at(graph, index);
        if (n->type == &concat_layer && n->input_count > 1 && is_flat(n)) orders[root_of(orders, index)].concat = index;
        if (!reshapes(n) || orders[index].keeps_order) continue;
        TRY(note_flat_form(graph, orders, index, n->inputs[0]));
        TRY(note_flat_form(graph, orders, n->inputs[0], index));
    }
    return WICK_OK;
}

static int64_t channels_first(int64_t place, int64_t size, int64_t channels) {
    return place % channels * (size / channels) + place / channels;
}

/* PyTorch's place for one place along a node's last axis. */
static int64_t node_place(const file_layout *layout, int index, int64_t place) {
    for (int64_t before = 0;;) {
        const node_order *set = &layout->orders[root_of(layout->orders, index)];
        if (set->image >= 0) {
            const wick_shape *image = &node_at(layout->graph, set->image)->shape;
            return before + channels_first(place, shape_size(image), shape_last(image));
        }
        if (set->concat < 0) return before + place;
        const int *part = node_at(layout->graph, set->concat)->inputs;
        for (int64_t width; place >= (width = shape_size(&node_at(layout->graph, *part)->shape)); part++) {
            place -= width;
            before += width;
        }
        index = *part;
    }
}

/* Rows stand for the layer's outputs, and a matrix's columns for its inputs. */
static int64_t axis_place(const file_layout *layout, bool is_row, int64_t place, int64_t size) {
    const parameter *p = layout->parameter;
    const node *n = node_at(layout->graph, p->node);
    if (!layout->orders || (!is_row && !n->input_count)) return place;
    if (p->taps) return is_row ? place : channels_first(place, size, shape_last(&p->shape));
    int index = is_row ? p->node : n->inputs[0];
    return size == shape_last(&node_at(layout->graph, index)->shape) ? node_place(layout, index, place) : place;
}

wick_shape layout_shape(const file_layout *layout) {
    const wick_shape *own = &layout->parameter->shape;
    wick_shape shape = *own;
    if (layout->transposed) return WICK_SHAPE(own->dims[1], own->dims[0]);
    if (!layout->orders || !layout->parameter->taps) return shape;
    shape.dims[1] = shape_last(own);
    memcpy(shape.dims + 2, own->dims + 1, (size_t)(own->rank - 2) * sizeof *own->dims);
    return shape;
}

wick_status layout_rearrange(const file_layout *layout, wick_type type, bool to_file, const char *from, char *to) {
    const wick_shape *shape = &layout->parameter->shape;
    const int64_t cols = shape_size_from(shape, 1), rows = shape_size(shape) / cols,
                  element = (int64_t)wick_type_size(type);
    int64_t *col_offsets = malloc((size_t)cols * sizeof *col_offsets);
    if (!col_offsets) return NO_MEMORY();
    for (int64_t col = 0; col < cols; col++)
        col_offsets[col] = axis_place(layout, false, col, cols) * (layout->transposed ? rows : 1) * element;
    for (int64_t row = 0, own = 0; row < rows; row++) {
        int64_t row_offset = axis_place(layout, true, row, rows) * (layout->transposed ? 1 : cols) * element;
        for (int64_t col = 0; col < cols; col++, own += element) {
            int64_t stored = row_offset + col_offsets[col];
            memcpy(to + (to_file ? stored : own), from + (to_file ? own : stored), (size_t)element);
        }
    }
    free(col_offsets);
    return WICK_OK;
}
