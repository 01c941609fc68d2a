//! Products so small that planning them would take longer than the arithmetic.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::block::Block;
use super::epilogue::{finish, plain_outputs};
use super::kernel::{Strip, TILE_ROWS, multiply_by_columns, multiply_by_rows, widths};
use super::matrix::{Matrix, Stored};
use super::{Job, SEGMENT};
use crate::ops::copy::{Grid, copy_rectangle};
use crate::simd::Level;
use crate::threads::Threads;

const MAX_SIDE: usize = 64;
/// The most elements of B, which may be packed on the stack.
const MAX_RIGHT: usize = 2 * MAX_SIDE * MAX_SIDE;

pub(super) fn suits<E: Stored>(job: &Job<E>, threads: Threads) -> bool {
    let &Job { batch, m, n, k, .. } = job;
    let is_shared_by_batch = threads.count() == 1 || batch >= 2 * threads.count();
    E::IS_SUM
        && is_shared_by_batch
        && m.max(n) <= MAX_SIDE
        && k <= if n > 1 && m > 1 { SEGMENT } else { MAX_SIDE }
        && k * n <= MAX_RIGHT
}

/// # Safety
/// The product must be valid, and one that [`suits`] this path. No other thread may touch the outputs of `batches`.
pub(super) unsafe fn multiply<E: Stored>(level: Level, job: &Job<E>, batches: Range<usize>) {
    let &Job { m, n: columns, k: depth, a, b, .. } = job;
    let mut sums = MaybeUninit::<[E::Sum; TILE_ROWS * MAX_SIDE]>::uninit();
    let sums = Matrix::row_major(sums.as_mut_ptr().cast(), MAX_SIDE);
    let mut packed = MaybeUninit::<[E::Sum; MAX_RIGHT]>::uninit();
    let packed = Matrix::<E::Sum>::row_major(packed.as_mut_ptr().cast(), columns);
    let (_, panel) = widths::<E::Sum>(level);
    let by_columns = b.column_stride != 1 && b.row_stride == 1 && m <= TILE_ROWS;
    let packs = b.column_stride != 1 && !by_columns;
    let multiply = if by_columns { multiply_by_columns } else { multiply_by_rows };
    let outputs = plain_outputs(job);
    for batch in batches.clone() {
        let b = b.cast().in_batch(batch);
        if packs && (batch == batches.start || b.batch_stride != 0) {
            let [to, from] =
                [packed, b].map(|x| Grid { pointer: x.pointer.cast(), strides: [x.row_stride, x.column_stride] });
            // SAFETY: B is valid, and fits the room.
            unsafe { copy_rectangle(level, size_of::<E>(), to, from, [depth, columns]) };
        }
        let b = Matrix { batch_stride: panel as isize, ..if packs { packed } else { b } };
        for row in (0..m).step_by(TILE_ROWS) {
            let (rows, a) = (TILE_ROWS.min(m - row), a.cast().in_batch(batch).starting_at(row, 0));
            let target = outputs.map_or(sums, |c| c.in_batch(batch).starting_at(row, 0));
            // SAFETY: the strip lies in the product, and `sums` has room for one.
            unsafe {
                multiply(
                    level,
                    &Strip {
                        rows,
                        columns,
                        depth,
                        a,
                        b,
                        resume: None,
                        target,
                        add: false,
                        prefetch: false,
                        b_ahead: (0, 0),
                    },
                );
                if outputs.is_none() {
                    finish(level, job, Block { batch, row, column: 0, rows, columns }, sums);
                }
            }
        }
    }
}
