/* wick trains small neural networks on an NVIDIA GPU, or on the CPU, from inside a C or C++ program.
 *
 * This header includes the whole API. Rules that hold for all of it:
 *
 * - A call that can fail returns a wick_status, which is 0 on success, and wick_error() names the cause.
 *   A refused call changes nothing. The library never exits, aborts or prints.
 * - A pointer to options may be NULL, and a zero field means its default.
 * - Strings and structs that you pass are copied or read during the call, unless a function says otherwise.
 * - One thread at a time may use an object. Different objects may be used from different threads.
 */
#ifndef WICK_WICK_H
#define WICK_WICK_H

#include <wick/base.h>
#include <wick/checkpoint.h>
#include <wick/custom.h>
#include <wick/data.h>
#include <wick/general.h>
#include <wick/gradcheck.h>
#include <wick/graph.h>
#include <wick/image_layers.h>
#include <wick/layers.h>
#include <wick/model.h>
#include <wick/optimizer.h>
#include <wick/profile.h>
#include <wick/sequence_layers.h>
#include <wick/team.h>
#include <wick/tensor.h>
#include <wick/text.h>
#include <wick/train.h>

#endif
