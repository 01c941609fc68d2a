//! The register kernels. In each of them a lane holds one chain of FMAs, in ascending k.

mod columns;
mod rows;

pub(super) use columns::{dot_segments, multiply_by_columns};
use fearless_simd::prelude::*;
pub(super) use rows::{multiply_abreast, multiply_by_rows};

use super::matrix::{Matrix, Sum, Vector};
use crate::simd::{Level, load_first, on_level, store_first};

/// Rows of a register tile. Six by four vectors fill 32 registers, and six by two fill 16.
pub(super) const TILE_ROWS: usize = 6;

/// Chains that fill the four cycles of a multiply-add.
pub(super) const ABREAST: usize = 4;

/// The processor prefetches by itself only within one of these.
pub(super) const PAGE_BYTES: usize = 4096;

const fn tile_vectors<S: Simd>() -> usize {
    match <S::u8s as SimdBase<S>>::LEN {
        64 => 4,
        _ if cfg!(target_arch = "aarch64") => 4,
        32 => 2,
        // No FMA instruction: emulating one takes every register.
        _ => 1,
    }
}

/// The lanes of a vector of `T`, and the columns of a register tile.
pub(super) fn widths<T: Sum>(level: Level) -> (usize, usize) {
    fn on<S: Simd, T: Sum>(_: S) -> (usize, usize) {
        (Vector::<S, T>::LEN, Vector::<S, T>::LEN * tile_vectors::<S>())
    }
    on_level!(level, simd => on::<_, T>(simd))
}

/// Some rows of A times some columns of B, over a stretch of K.
#[derive(Clone, Copy)]
pub(super) struct Strip<T> {
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) depth: usize,
    pub(super) a: Matrix<T>,
    /// Cut into panels as wide as a register tile, which lie `batch_stride` apart.
    pub(super) b: Matrix<T>,
    /// The chains so far, if the segment was begun by an earlier call.
    pub(super) resume: Option<Matrix<T>>,
    /// Has contiguous rows.
    pub(super) target: Matrix<T>,
    /// Whether the chains are added to `target`, or replace it.
    pub(super) add: bool,
    /// Whether each segment has its own matrix in the batch `target`, and is not added to the one before.
    pub(super) apart: bool,
    /// Whether to fetch ahead into the cache: the target and the next rows of A, or else what comes next of B.
    pub(super) prefetch: bool,
    /// The first and the number of rows of B to fetch likewise.
    pub(super) b_ahead: (usize, usize),
}

/// Calls `$kernel` with the least row count that is compiled and covers the strip. Spare rows repeat the last one.
macro_rules! for_rows {
    ($rows:expr, $kernel:ident::<$($before:tt),*>$arguments:tt) => {
        match $rows {
            1 => $kernel::<$($before,)* 1>$arguments,
            2 => $kernel::<$($before,)* 2>$arguments,
            3 | 4 => $kernel::<$($before,)* 4>$arguments,
            _ => $kernel::<$($before,)* TILE_ROWS>$arguments,
        }
    };
}
use for_rows;

impl<T: Sum> Strip<T> {
    #[inline(always)]
    fn rows(&self, first: usize, rows: usize) -> Self {
        let from_first = |matrix: Matrix<T>| matrix.starting_at(first, 0);
        Strip {
            rows,
            a: from_first(self.a),
            resume: self.resume.map(from_first),
            target: from_first(self.target),
            ..*self
        }
    }

    /// With the target of one of its segments, which are delivered in order.
    #[inline(always)]
    fn for_segment(&self, segment: usize) -> Self {
        match self.apart {
            true => Strip { target: self.target.in_batch(segment), ..*self },
            false => Strip { add: self.add || segment > 0, ..*self },
        }
    }

    #[inline(always)]
    fn clamp(&self, row: usize) -> usize {
        row.min(self.rows - 1)
    }

    /// # Safety
    /// The first `count` lanes, from `column`, are columns of the strip.
    #[inline(always)]
    unsafe fn deliver<S: Simd>(&self, simd: S, chains: Vector<S, T>, row: usize, column: usize, count: usize) {
        if row < self.rows {
            // SAFETY: the target has these lanes, and holds earlier sums when `add` is set.
            unsafe {
                let target = self.target.at(row, 0).add(column);
                let sums = if self.add { load_first::<S, Vector<S, T>>(simd, target, count) + chains } else { chains };
                store_first(sums, target, count);
            }
        }
    }
}
