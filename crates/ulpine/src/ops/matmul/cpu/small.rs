//! Products so small that planning them would take longer than the arithmetic.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::block::Block;
use super::epilogue::{finish, is_bare, room_for_sums};
use super::kernel::{Strip, TILE_ROWS, multiply_by_columns, multiply_by_rows, widths};
use super::matrix::{Matrix, Stored};
use super::plan::packs_a;
use super::{Job, SEGMENT};
use crate::simd::Level;
use crate::threads::Threads;

/// The most outputs, whose sums may be held on the stack.
const MAX_OUTPUTS: usize = 1 << 12;
/// The most elements of B, which may be packed there.
const MAX_RIGHT: usize = 1 << 13;

pub(super) fn suits<E: Stored>(job: &Job<E>, threads: Threads) -> bool {
    let &Job { batch, m, n, k, .. } = job;
    let is_shared_by_batch = threads.count() == 1 || batch >= 2 * threads.count();
    is_shared_by_batch && k <= SEGMENT && m * n <= MAX_OUTPUTS && k * n <= MAX_RIGHT && !packs_a(job)
}

/// # Safety
/// The job is valid as for [`multiply`](super::multiply), is not empty, and [`suits`] this path. No other thread
/// touches the outputs of `batches`.
pub(super) unsafe fn multiply<E: Stored>(level: Level, job: &Job<E>, batches: Range<usize>) {
    let &Job { m: rows, n: columns, k: depth, a, b, .. } = job;
    let mut sums = MaybeUninit::<[E::Sum; MAX_OUTPUTS]>::uninit();
    let sums = Matrix::row_major(sums.as_mut_ptr().cast(), columns);
    let mut packed = MaybeUninit::<[E::Sum; MAX_RIGHT]>::uninit();
    let packed = Matrix::<E::Sum>::row_major(packed.as_mut_ptr().cast(), columns);
    let (_, panel) = widths::<E::Sum>(level);
    let by_columns = b.column_stride != 1 && b.row_stride == 1 && a.column_stride == 1 && rows <= TILE_ROWS;
    let packs = b.column_stride != 1 && !by_columns;
    let multiply = if by_columns { multiply_by_columns } else { multiply_by_rows };
    let in_place = room_for_sums(job);
    for batch in batches.clone() {
        let (a, b) = (a.cast().in_batch(batch), b.cast().in_batch(batch));
        if packs && (batch == batches.start || b.batch_stride != 0) {
            // SAFETY: `suits` has checked that B fits the room, and `packs_a` that it holds sums.
            unsafe { packed.copy_from(level, b, [depth, columns]) };
        }
        let b = Matrix { batch_stride: panel as isize, ..if packs { packed } else { b } };
        let target = in_place.map_or(sums, |c| c.in_batch(batch));
        let strip = Strip {
            rows,
            columns,
            depth,
            a,
            b,
            resume: None,
            target,
            add: false,
            apart: false,
            prefetch: false,
            b_ahead: (0, 0),
        };
        // SAFETY: the strip is one whole product, of one segment, whose outputs `suits` has checked to fit in `sums`.
        unsafe {
            multiply(level, &strip);
            if in_place.is_none() || !is_bare(job) {
                finish(level, job, Block { batch, row: 0, column: 0, rows, columns }, target);
            }
        }
    }
}
