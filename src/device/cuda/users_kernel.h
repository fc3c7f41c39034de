/* A kernel that the user has brought, loaded on one GPU. */
#pragma once

#include "device/cuda/driver.h"

#include <wick/kernel.h>

struct wick_kernel {
    CUcontext context;
    CUmodule module;
    CUfunction function;
    int processors, most_threads, most_shared_bytes; /* the last two for one block, and of dynamic memory */
};

/* The options are as wick_kernel_suggest leaves them, and the kernel's context is current. */
wick_status users_kernel_launch(const wick_kernel *kernel, const wick_launch_options *complete, void **arguments,
                                CUstream stream);
