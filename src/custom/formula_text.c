#include "custom/formula_text.h"

#include "core/basics.h"
#include "core/text.h"

#include <locale.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_FORMULA_BYTES = 1000, MAX_NESTING = 32 };

typedef struct {
    const char *at;
    term_table *table;
    bool has_target;
    int depth;
    locale_t plain;
} parser;

typedef struct {
    const char *name;
    int operands;
    function f; /* FN_COPY: `build` does it */
    term_id (*build)(term_table *t, term_id a, term_id b);
} known_function;

static term_id sine(term_table *t, term_id a, term_id b) { return (void)b, term_sine(t, a); }
static term_id cosine(term_table *t, term_id a, term_id b) { return sine(t, term_affine(t, a, 1, M_PI / 2), b); }
static term_id sign(term_table *t, term_id a, term_id b) {
    return (void)b, term_apply(t, FN_SUBTRACT, term_compare(t, a, term_constant(t, 0), true),
                               term_compare(t, term_constant(t, 0), a, true));
}

static const known_function functions[] = {{"abs", 1, FN_ABS},           {"cos", 1, .build = cosine},
                                           {"exp", 1, FN_EXP},           {"gelu", 1, FN_GELU},
                                           {"log", 1, FN_LOG},           {"max", 2, FN_MAX},
                                           {"min", 2, FN_MIN},           {"pow", 2, .build = term_power},
                                           {"relu", 1, FN_RELU},         {"sigmoid", 1, FN_SIGMOID},
                                           {"sign", 1, .build = sign},   {"sin", 1, .build = sine},
                                           {"softplus", 1, FN_SOFTPLUS}, {"sqrt", 1, FN_SQRT},
                                           {"swish", 1, FN_SWISH},       {"tanh", 1, FN_TANH}};

static void skip_space(parser *p) { p->at += strspn(p->at, " \t\r\n"); }

static bool take(parser *p, const char *symbol) {
    skip_space(p);
    if (strncmp(p->at, symbol, strlen(symbol)) != 0) return false;
    p->at += strlen(symbol);
    return true;
}

static wick_status expect(parser *p, const char *symbol) {
    return take(p, symbol) ? WICK_OK : REFUSE("expected '%s'", symbol);
}

static wick_status read_choice(parser *p, term_id *result);

static wick_status read_call(parser *p, const known_function *known, term_id *result) {
    term_id operands[2] = {0};
    for (int i = 0; i < known->operands; i++) {
        TRY(expect(p, i ? "," : "("));
        TRY(read_choice(p, &operands[i]));
    }
    *result = known->build ? known->build(p->table, operands[0], operands[1])
                           : term_apply(p->table, known->f, operands[0], operands[1]);
    return expect(p, ")");
}

static bool take_word(parser *p, size_t length, const char *word) { return strlen(word) == length && take(p, word); }

static wick_status read_name(parser *p, term_id *result) {
    size_t length = strspn(p->at, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789");
    if (!length) return REFUSE("expected a number, a name or '('");
    *result = take_word(p, length, "x")                    ? TERM_X
              : p->has_target && take_word(p, length, "y") ? TERM_Y
              : take_word(p, length, "pi")                 ? term_constant(p->table, M_PI)
                                                           : TERM_NONE;
    if (*result) return WICK_OK;
    name_list names = {0};
    for (const known_function *known = functions; known < functions + COUNT_OF(functions); known++) {
        if (take_word(p, length, known->name)) return read_call(p, known, result);
        name_list_add(&names, known->name);
    }
    return REFUSE("'%.*s' is none of x, %spi, %s", (int)smaller((int64_t)length, 60), p->at, p->has_target ? "y, " : "",
                  names.text);
}

static wick_status read_atom(parser *p, term_id *result) {
    if (take(p, "(")) {
        TRY(read_choice(p, result));
        return expect(p, ")");
    }
    char *end = NULL;
    double number = strspn(p->at, ".0123456789") ? strtod_l(p->at, &end, p->plain) : 0;
    if (!end || end == p->at) return read_name(p, result);
    p->at = end;
    *result = term_constant(p->table, number);
    return WICK_OK;
}

static wick_status read_nested(parser *p, wick_status (*read)(parser *, term_id *), term_id *result) {
    if (p->depth++ > MAX_NESTING) return REFUSE("it may be nested up to %d deep", MAX_NESTING);
    TRY(read(p, result));
    p->depth--;
    return WICK_OK;
}

/* As in mathematics, -x^2 is -(x^2), and a^b^c is a^(b^c). */
static wick_status read_power(parser *p, term_id *result) {
    term_id inner = TERM_NONE;
    if (take(p, "-")) {
        TRY(read_nested(p, read_power, &inner));
        *result = term_affine(p->table, inner, -1, 0);
        return WICK_OK;
    }
    TRY(read_atom(p, result));
    if (!take(p, "^")) return WICK_OK;
    TRY(read_nested(p, read_power, &inner));
    *result = term_power(p->table, *result, inner);
    return WICK_OK;
}

typedef struct {
    const char *symbol;
    function f;
} infix;

static wick_status read_series(parser *p, wick_status (*read)(parser *, term_id *), infix one, infix other,
                               term_id *result) {
    TRY(read(p, result));
    for (bool is_one; (is_one = take(p, one.symbol)) || take(p, other.symbol);) {
        term_id next = TERM_NONE;
        TRY(read(p, &next));
        *result = term_apply(p->table, is_one ? one.f : other.f, *result, next);
    }
    return WICK_OK;
}

static wick_status read_product(parser *p, term_id *result) {
    return read_series(p, read_power, (infix){"*", FN_MULTIPLY}, (infix){"/", FN_DIVIDE}, result);
}

static wick_status read_sum(parser *p, term_id *result) {
    return read_series(p, read_product, (infix){"+", FN_ADD}, (infix){"-", FN_SUBTRACT}, result);
}

static wick_status read_comparison(parser *p, term_id *result) {
    static const struct {
        const char *symbol;
        bool swaps, is_greater;
    } comparisons[] = {{"<=", false, false}, {">=", true, false}, {"<", true, true}, {">", false, true}};
    TRY(read_sum(p, result));
    for (int i = 0; i < COUNT_OF(comparisons); i++) {
        if (!take(p, comparisons[i].symbol)) continue;
        term_id sides[2] = {*result};
        TRY(read_sum(p, &sides[1]));
        bool swaps = comparisons[i].swaps;
        *result = term_compare(p->table, sides[swaps], sides[!swaps], comparisons[i].is_greater);
        break;
    }
    return WICK_OK;
}

static wick_status read_branches(parser *p, term_id *result) {
    term_id chosen = TERM_NONE, otherwise = TERM_NONE;
    TRY(read_comparison(p, result));
    if (!take(p, "?")) return WICK_OK;
    TRY(read_choice(p, &chosen));
    TRY(expect(p, ":"));
    TRY(read_choice(p, &otherwise));
    *result = term_choose(p->table, *result, chosen, otherwise);
    return WICK_OK;
}

static wick_status read_choice(parser *p, term_id *result) { return read_nested(p, read_branches, result); }

wick_status formula_parse(const char *text, bool has_target, term_table *table, term_id *result) {
    if (strnlen(text, MAX_FORMULA_BYTES + 1) > MAX_FORMULA_BYTES)
        return REFUSE("it may have up to %d bytes", MAX_FORMULA_BYTES);
    parser p = {text, table, has_target, .plain = newlocale(LC_ALL_MASK, "C", (locale_t)0)};
    if (!p.plain) return NO_MEMORY();
    wick_status status = read_choice(&p, result);
    freelocale(p.plain);
    if (!status && *p.at) status = REFUSE("expected an operator or the end");
    if (status) return FAIL_WITHIN(status, "at character %d", (int)(p.at - text) + 1);
    return table->mistake ? REFUSE("%s", table->mistake) : WICK_OK;
}
