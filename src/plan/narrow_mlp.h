/* The networks whose weight gradients fit in the registers of four warps. */
#pragma once

/* With more outputs than a short end has, they have one layer fewer. */
enum { NARROW_WIDTH = 64, MAX_NARROW_LAYERS = 5, NARROW_SHORT_END = 8 };
