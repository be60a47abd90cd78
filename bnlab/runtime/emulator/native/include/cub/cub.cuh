// Of CUB, the emulator has the reductions over a warp and over a block.
#pragma once
#include <cub/block/block_reduce.cuh>
