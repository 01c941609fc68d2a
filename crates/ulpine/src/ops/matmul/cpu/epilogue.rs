//! What happens to each finished sum, once: `fma(alpha, sum, beta·C) + bias`.

use std::slice;

use fearless_simd::Simd;
use smallvec::SmallVec;

use super::block::Block;
use super::matrix::{Matrix, Stored, Sum};
use super::{Job, Matrices};
use crate::simd::{Level, on_level};

/// Outputs finished at a time, so that each step is a plain loop over slices in the nearest cache.
const RUN: usize = 64;

/// C, if its outputs are the plain sums and kernels can write them there, so that [`finish`] has nothing to do.
#[inline(always)]
pub(super) fn plain_outputs<E: Stored>(job: &Job<E>) -> Option<Matrix<E::Sum>> {
    let is_plain =
        job.alpha == E::Sum::from(1_u8) && job.beta == E::Sum::default() && job.bias.is_none() && job.tail.is_none();
    (is_plain && E::IS_SUM && job.c.column_stride == 1).then_some(job.c.cast())
}

/// Turns the row-major `sums` of `block` into its outputs.
///
/// # Safety
/// The product must be valid, `sums` must cover the block, and no other thread may touch the block's outputs.
#[inline(never)]
pub(super) unsafe fn finish<E: Stored>(level: Level, job: &Job<E>, block: Block, sums: Matrix<E::Sum>) {
    let part = |matrix: Matrix<E>| matrix.in_batch(block.batch).starting_at(block.row, block.column);
    if let Some(tail) = job.tail {
        let arrays = tail.starting_at([block.batch, block.row, block.column]).arrays.into_iter().flatten();
        let matrices: SmallVec<[_; 5]> =
            [untyped(sums)].into_iter().chain(arrays).chain([untyped(part(job.c))]).collect();
        // SAFETY: the caller's promise.
        return unsafe { tail.formula.0.run(&matrices, [block.rows, block.columns], &tail.scalars) };
    }
    let part = Job { c: part(job.c), bias: job.bias.map(part), ..*job };
    on_level!(level, simd => {
        for row in 0..block.rows {
            let whole = block.columns / RUN;
            // SAFETY: every run lies in the block. Whole runs have their own call so that their length is a constant.
            unsafe {
                for run in 0..whole {
                    finish_run(simd, &part, sums, row, run * RUN, RUN);
                }
                if whole * RUN < block.columns {
                    finish_run(simd, &part, sums, row, whole * RUN, block.columns % RUN);
                }
            }
        }
    });
}

fn untyped<T>(Matrix { pointer, row_stride, column_stride, .. }: Matrix<T>) -> Matrices {
    let [row_stride, column_stride] = [row_stride as i64, column_stride as i64];
    Matrices { address: pointer.expose_provenance() as u64, batch_stride: 0, row_stride, column_stride }
}

#[inline(always)]
unsafe fn finish_run<E: Stored>(
    simd: impl Simd,
    job: &Job<E>,
    sums: Matrix<E::Sum>,
    row: usize,
    column: usize,
    len: usize,
) {
    let &Job { alpha, beta, c, bias, .. } = job;
    let mut values = [E::Sum::default(); RUN];
    let values = &mut values[..len];
    // SAFETY: the caller vouches for this run of the sums, of C and of the bias.
    unsafe {
        let sums = slice::from_raw_parts(sums.at(row, column), len);
        if beta == E::Sum::default() {
            values.iter_mut().zip(sums).for_each(|(value, &sum)| *value = alpha * sum);
        } else {
            read(simd, c.starting_at(row, column), values);
            values.iter_mut().zip(sums).for_each(|(value, &sum)| *value = alpha.fma(sum, beta * *value));
        }
        if let Some(bias) = bias {
            let mut terms = [E::Sum::default(); RUN];
            read(simd, bias.starting_at(row, column), &mut terms[..len]);
            values.iter_mut().zip(&terms).for_each(|(value, &term)| *value += term);
        }
        let mut outputs = [E::default(); RUN];
        E::narrow_slice(simd, values, &mut outputs[..len]);
        if c.column_stride == 1 {
            c.at(row, column).copy_from_nonoverlapping(outputs.as_ptr(), len);
        } else {
            (0..len).for_each(|index| c.at(row, column + index).write(outputs[index]));
        }
    }
}

/// Fills `values` from the first row of `source`.
#[inline(always)]
unsafe fn read<E: Stored>(simd: impl Simd, source: Matrix<E>, values: &mut [E::Sum]) {
    // SAFETY: the caller vouches for as many elements as `values` has.
    unsafe {
        match source.column_stride {
            0 => values.fill((*source.pointer).widen()),
            1 => E::widen_slice(simd, slice::from_raw_parts(source.pointer, values.len()), values),
            _ => (0..values.len()).for_each(|index| values[index] = (*source.at(0, index)).widen()),
        }
    }
}
