// CUTLASS's sm_80 GEMM for d = a @ b.T in fp16, with ROWS, COLUMNS and STAGES given before this text.

#include <cutlass/epilogue/thread/linear_combination.h>
#include <cutlass/gemm/kernel/default_gemm.h>

using namespace cutlass;
using Half = half_t;
using Block = gemm::GemmShape<ROWS, COLUMNS, 32>;
using Order = gemm::threadblock::GemmIdentityThreadblockSwizzle<8>;
using Kernel =
    gemm::kernel::DefaultGemm<Half, layout::RowMajor, 8, Half, layout::ColumnMajor, 8, Half, layout::RowMajor, float,
                              arch::OpClassTensorOp, arch::Sm80, Block, gemm::GemmShape<64, 64, 32>,
                              gemm::GemmShape<16, 8, 16>, epilogue::thread::LinearCombination<Half, 8, float, float>,
                              Order, STAGES, false, arch::OpMultiplyAdd>::GemmKernel;

struct Launch {
  int grid[2], shared, size;
  Kernel::Params parameters;
};

// What CUTLASS's host code would work out.
extern "C" __global__ void prepare(Launch* launch, Half* a, Half* b, Half* d, int m, int n, int k) {
  const auto tiles = Order::get_tiled_shape({m, n, k}, {ROWS, COLUMNS, 32}, 1);
  const dim3 grid = Order::get_grid_shape(tiles);
  const Kernel::Params parameters({m, n, k}, tiles, {a, k}, {b, k}, {d, n}, {d, n});
  *launch = {{int(grid.x), int(grid.y)}, sizeof(Kernel::SharedStorage), sizeof(parameters), parameters};
}

extern "C" __global__ void cutlass_gemm(const Kernel::Params parameters) {
  extern __shared__ __align__(128) char shared[];
  Kernel()(parameters, *reinterpret_cast<Kernel::SharedStorage*>(shared));
}
