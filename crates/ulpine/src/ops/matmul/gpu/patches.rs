//! The `ieee` kernel for one short segment: a thread to each patch of outputs, with no shared memory.
//!
//! Neighbouring threads meet in the first-level cache. A warp spans as many matrices as it takes, so large batches of
//! small ones need almost no padding.

use ulpine_kernel::prelude::*;

use super::super::product::{Matrices, Product};
use super::epilogue::{Epilogue, EpilogueSpec, Fragment};
use super::params::{Lines, Operands, float, sum_type, vector_width};
use crate::Result;
use crate::device::{Args, Grid, KernelSpec, Queue};
use crate::ops::divisor::Divisor;

const THREADS: u32 = 128;
/// Rows and columns in a patch, and values of K that a thread reads at once.
pub(super) const SIDE: u32 = 4;
const SECTOR_BYTES: u32 = 32;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Patches {
    pub dtype: DType,
    pub along_k: [bool; 2],
    /// Whether each operand can be read in vectors.
    pub wide: [bool; 2],
    /// Whether neighbouring threads take neighbouring columns, so that they fill sectors of a misaligned C.
    pub interleaved: bool,
    pub epilogue: EpilogueSpec,
}

impl Patches {
    /// # Safety
    /// The product's matrices are valid on `queue`.
    pub(super) unsafe fn launch(queue: &Queue, product: &Product) -> Result<()> {
        let Product { dtype, batch, m, n, a, b, .. } = *product;
        let is_wide = |lines: Matrices, count: usize| match lines.runs_along_rows() {
            true => lines.has_aligned_rows(dtype, vector_width(dtype)),
            false => {
                lines.transposed().has_aligned_rows(dtype, vector_width(dtype)) && count.is_multiple_of(SIDE as usize)
            }
        };
        let (along_k, wide) = (Operands::run_along_k(product), [is_wide(a, m), is_wide(b.transposed(), n)]);
        let (patches, mut args) = ([m, n].map(|lines| lines.div_ceil(SIDE as usize)), Args::new());
        Operands::push(product, &mut args);
        Epilogue::push(product, &mut args);
        patches.iter().for_each(|count| Divisor::push(*count, &mut args));
        let has_runs = product.c.has_aligned_rows(dtype, vector_width(dtype)) && n.is_multiple_of(SIDE as usize);
        let interleaved = !has_runs && (along_k[1] || !wide[1]);
        let kernel = Patches { dtype, along_k, wide, interleaved, epilogue: EpilogueSpec::of(product) };
        // SAFETY: the caller's promise; the kernel checks every index against the sizes.
        unsafe { queue.launch(&kernel, Grid::of((batch * patches[0] * patches[1]).div_ceil(THREADS as usize)), &args) }
    }
}

/// A patch's lines of one operand. Those past the edge repeat the last, and feed no output that is stored.
struct Band {
    lines: Vec<Global<Untyped>>,
    k_stride: Val<i64>,
    along_k: bool,
    wide: bool,
}

impl Band {
    fn new(operand: Lines, along_k: bool, wide: bool, batch: Val<u32>, [first, step, end]: [Val<u32>; 3]) -> Band {
        let lines = (0..SIDE).map(|i| operand.at(batch, (first + step * i).min(end - 1), constant(0))).collect();
        Band { lines, k_stride: if wide && along_k { constant(1) } else { operand.k_stride() }, along_k, wide }
    }

    fn at(&self, line: usize, k: Val<u32>) -> Global<Untyped> {
        self.lines[line].at(k.cast::<i64>() * self.k_stride)
    }

    /// Asks for a share of the band, as number `rank` of the threads that read it. They then wait for memory only once.
    fn prefetch(&self, k: Val<u32>, rank: Val<u32>, sharers: Val<u32>) {
        let in_sector = SECTOR_BYTES / self.lines[0].dtype().size() as u32;
        let (lines, step) = if self.along_k { (self.lines.len(), in_sector) } else { (1, 1) };
        // There may be 2^28 sharers, whose steps would overflow.
        range(rank.min(k) * step, k)
            .step_by(sharers.min(k + 1) * step)
            .run(|k| (0..lines).for_each(|line| self.at(line, k).prefetch()));
    }

    /// Every line's value, at each of `count` values of K from `k` on.
    fn read(&self, k: Val<u32>, count: u32) -> Vec<Vec<Val<Untyped>>> {
        let width = vector_width(self.lines[0].dtype());
        let run = |first: Global<Untyped>| {
            let starts = (0..SIDE).step_by(width as usize);
            Vec::from_iter(starts.flat_map(|i| first.plus(i).load_vector(width as usize, Access::ReadOnly)))
        };
        let lines = || 0..self.lines.len();
        match (self.wide, self.along_k) {
            (true, false) => (0..count).map(|i| run(self.at(0, k + i))).collect(),
            (true, true) if count == SIDE => {
                let runs = Vec::from_iter(lines().map(|line| run(self.at(line, k))));
                (0..SIDE as usize).map(|i| runs.iter().map(|run| run[i]).collect()).collect()
            }
            _ => {
                let value =
                    |line, i: u32| self.at(line, k).at(self.k_stride * i64::from(i)).load_with(Access::ReadOnly);
                (0..count).map(|i| lines().map(|line| value(line, i)).collect()).collect()
            }
        }
    }
}

impl KernelSpec for Patches {
    fn build(&self, target: &'static Target) -> Result<Kernel, BuildError> {
        let resident = if self.dtype == DType::F64 { 3 } else { 5 };
        build("matmul_patches", target, Block::of(THREADS).resident(resident), || {
            let (operands, epilogue) = (Operands::declare(self.dtype), Epilogue::declare(self.epilogue));
            let [down, across] = ["down", "across"].map(Divisor::declare);
            release_next_kernel();
            let [band, patch_column] = across.divide(block_index() * THREADS + thread_index());
            let [batch, patch_row] = down.divide(band);
            return_if(batch.ge(epilogue.batch));

            let (row, k) = (patch_row * SIDE, operands.k.cast::<u32>());
            let (column, step) =
                if self.interleaved { (patch_column, across.value) } else { (patch_column * SIDE, constant(1)) };
            let a = Band::new(operands.a, self.along_k[0], self.wide[0], batch, [row, constant(1), epilogue.m]);
            let b = Band::new(operands.b, self.along_k[1], self.wide[1], batch, [column, step, epilogue.n]);
            // Requests for a matrix that the whole batch shares would queue at the same few cache lines.
            let is_new = |operand: Lines| operand.matrices.batch_stride.ne(0) | batch.eq(0);
            when(is_new(operands.a), || a.prefetch(k, patch_column, across.value));
            when(is_new(operands.b), || b.prefetch(k, patch_row, down.value));

            let sum = sum_type(self.dtype);
            let sums = Vec::from_iter((0..SIDE * SIDE).map(|_| Var::new(float(sum, 0.0))));
            let add = |k: Val<u32>, count: u32| {
                for (a, b) in a.read(k, count).into_iter().zip(b.read(k, count)) {
                    let pairs = a.iter().flat_map(|a| b.iter().map(move |b| (a.cast_to(sum), b.cast_to(sum))));
                    sums.iter().zip(pairs).for_each(|(sum, (a, b))| sum.update(|sum| a.mul_add(b, sum)));
                }
            };
            range(0, k / SIDE * SIDE).step_by(SIDE).run(|k| add(k, SIDE));
            for_range(k / SIDE * SIDE, k, |k| add(k, 1));
            let run = if self.interleaved { 1 } else { SIDE };
            for first in (0..SIDE).step_by(run as usize) {
                let rows = sums.chunks(SIDE as usize).flat_map(|row| &row[first as usize..][..run as usize]);
                let fragment = Fragment {
                    batch,
                    row,
                    column: column + step * first,
                    row_offsets: (0..SIDE).collect(),
                    column_offsets: (0..run).collect(),
                    run: run as usize,
                    sums: rows.map(|sum| sum.get()).collect(),
                };
                epilogue.store(&fragment, &[]);
            }
        })
    }
}
