//! The `ieee` kernel for one short segment: a thread to each patch of outputs, with no shared memory.
//!
//! Neighbouring threads meet in the first-level cache. A warp spans as many matrices as it takes, so large batches of
//! small ones need almost no padding.

use ulpine_kernel::prelude::*;

use super::super::product::Product;
use super::chain::Untiled;
use super::epilogue::{EpilogueSpec, Fragment};
use super::params::{float, sum_type};
use crate::Result;
use crate::device::{Grid, KernelSpec, Queue};

const THREADS: u32 = 128;
/// Rows and columns in a patch.
pub(super) const SIDE: u32 = 4;
/// Values of K that a thread has in flight.
const AHEAD: u32 = 4;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Patches {
    pub dtype: DType,
    pub epilogue: EpilogueSpec,
}

impl Patches {
    /// # Safety
    /// The product's matrices are valid on `queue`.
    pub(super) unsafe fn launch(queue: &Queue, product: &Product) -> Result<()> {
        let (args, _) = Untiled::args(product, None);
        let patches = product.batch * product.m.div_ceil(SIDE as usize) * product.n.div_ceil(SIDE as usize);
        let kernel = Patches { dtype: product.dtype, epilogue: EpilogueSpec::of(product) };
        // SAFETY: the caller's promise; the kernel checks every index against the sizes.
        unsafe { queue.launch(&kernel, Grid::of(patches.div_ceil(THREADS as usize)), &args) }
    }
}

impl KernelSpec for Patches {
    fn build(&self, target: &'static Target) -> Result<Kernel, BuildError> {
        let resident = if self.dtype == DType::F64 { 3 } else { 5 };
        build("matmul_patches", target, Block::of(THREADS).resident(resident), || {
            let Untiled { operands, epilogue, .. } = Untiled::declare(self.dtype, self.epilogue);
            let patch = block_index() * THREADS + thread_index();
            let [down, across] = [epilogue.m, epilogue.n].map(|lines| lines.div_ceil(SIDE));
            let (band, column) = (patch / across, patch % across * SIDE);
            let (batch, row) = (band / down, band % down * SIDE);
            return_if(batch.ge(epilogue.batch));

            // Lines past the edge repeat the last, and feed no output that is stored.
            let sides =
                [(operands.a, row, epilogue.m), (operands.b, column, epilogue.n)].map(|(operand, first, end)| {
                    (
                        operand,
                        Vec::from_iter((0..SIDE).map(|i| operand.at(batch, (first + i).min(end - 1), constant(0)))),
                    )
                });
            let sum = sum_type(self.dtype);
            let sums = Vec::from_iter((0..SIDE * SIDE).map(|_| Var::new(float(sum, 0.0))));
            range(0, operands.k.cast::<u32>()).unroll(AHEAD).run(|k| {
                let [a, b] = sides.each_ref().map(|(operand, lines)| {
                    let offset = k.cast::<i64>() * operand.k_stride();
                    Vec::from_iter(lines.iter().map(|line| line.at(offset).load_with(Access::ReadOnly).cast_to(sum)))
                });
                let pairs = a.iter().flat_map(|a| b.iter().map(move |b| (*a, *b)));
                sums.iter().zip(pairs).for_each(|(sum, (a, b))| sum.update(|sum| a.mul_add(b, sum)));
            });
            let (offsets, sums) = (Vec::from_iter(0..SIDE), sums.into_iter().map(Var::get).collect());
            let fragment = Fragment {
                batch,
                row,
                column,
                row_offsets: offsets.clone(),
                column_offsets: offsets,
                run: SIDE as usize,
                sums,
            };
            epilogue.store(&fragment, &[]);
        })
    }
}
