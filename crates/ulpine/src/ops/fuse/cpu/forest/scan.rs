//! Running sums, which add whole subtrees, the largest first.

use std::mem::MaybeUninit;

use fearless_simd::prelude::*;

use super::{Forest, Lane};
use crate::ops::copy::Grid;
use crate::simd::{LINE_BYTES, load_first, on_level, prefetch, store, store_first};

/// More levels than a piece's tree has.
const LEVELS: usize = 24;

pub(super) unsafe fn scan<T: Lane>(forest: &Forest, _: u64, out: Grid, starts: Option<Grid>) {
    let Some(starts) = starts else { return };
    // SAFETY: the contract of `Fold::run`.
    on_level!(forest.level, simd => unsafe {
        if forest.across { scan_across::<_, T>(simd, forest, out, starts) } else { scan_along::<_, T>(simd, forest, out, starts) }
    })
}

/// The start and the total of each finished subtree that has no right sibling yet, by its level.
type Open<V> = [MaybeUninit<[V; 2]>; LEVELS];

/// Takes in the subtree of this `number`, and gives the start of the next.
///
/// # Safety
/// Every earlier number has been taken in, in order.
#[inline(always)]
unsafe fn next_start<S: Simd, V: SimdBase<S>>(open: &mut Open<V>, number: usize, [mut start, mut total]: [V; 2]) -> V {
    let level = number.trailing_ones() as usize;
    for sibling in &open[..level] {
        // SAFETY: each set bit of the number stands for an earlier subtree of that level.
        let sibling = unsafe { sibling.assume_init_ref() };
        (start, total) = (sibling[0], sibling[1] + total);
    }
    open[level].write([start, total]);
    start + total
}

#[inline(always)]
unsafe fn scan_along<S: Simd, T: Lane>(simd: S, forest: &Forest, out: Grid, starts: Grid) {
    let ([rows, len], lanes) = (forest.size, <T::Vector<S>>::LEN);
    let mut open = [const { MaybeUninit::uninit() }; LEVELS];
    for row in 0..rows {
        // SAFETY: the caller's promise. A vector that is stored past a row's end is overwritten by the next row.
        unsafe {
            let (from, to) = (forest.line::<T>(row), out.at(size_of::<T>(), [row, 0]).cast::<T>());
            let mut start = T::Vector::<S>::splat(simd, starts.at(size_of::<T>(), [row, 0]).cast::<T>().read());
            for vector in 0..len.div_ceil(lanes) {
                // Going up, every lane gets its subtree's total. Going down, a right child starts after its sibling.
                let mut total: T::Vector<S> = load_first(simd, from.add(vector * lanes), len - vector * lanes);
                let (mut siblings, mut before) = ([total; 4], start);
                for (level, sibling) in siblings.iter_mut().enumerate().take(lanes.ilog2() as usize) {
                    *sibling = T::Vector::<S>::from_fn(
                        simd,
                        #[inline(always)]
                        |lane| total[lane ^ (1 << level)],
                    );
                    total += *sibling;
                }
                for level in (0..lanes.ilog2() as usize).rev() {
                    let is_right = [0xaaaa, 0xcccc, 0xf0f0, 0xff00][level];
                    let is_right = <T::Vector<S> as SimdBase<S>>::Mask::from_bitmask(simd, is_right);
                    before = is_right.select(before + siblings[level], before);
                }
                store(before, to.add(vector * lanes));
                if (vector + 1) * lanes < len {
                    start = next_start(&mut open, vector, [start, total]);
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn scan_across<S: Simd, T: Lane>(simd: S, forest: &Forest, out: Grid, starts: Grid) {
    let ([lines, rows], lanes) = (forest.size, <T::Vector<S>>::LEN);
    let mut open = [const { MaybeUninit::uninit() }; LEVELS];
    for row in (0..rows.div_ceil(lanes)).map(|vector| vector * lanes) {
        // SAFETY: the caller's promise; no lane past the last row is touched.
        unsafe {
            let mut start = T::Vector::<S>::from_fn(
                simd,
                #[inline(always)]
                |lane| starts.at(size_of::<T>(), [(row + lane).min(rows - 1), 0]).cast::<T>().read(),
            );
            for pair in 0..lines.div_ceil(2) {
                let [left, right] = [2 * pair, 2 * pair + 1].map(|line| forest.line::<T>(line).wrapping_add(row));
                let [to_left, to_right] =
                    [2 * pair, 2 * pair + 1].map(|line| out.at(size_of::<T>(), [line, row]).cast());
                store_first(start, to_left, rows - row);
                if 2 * pair + 1 < lines {
                    [left, right].into_iter().for_each(|values| prefetch(values.wrapping_byte_add(2 * LINE_BYTES)));
                    let left: T::Vector<S> = load_first(simd, left, rows - row);
                    store_first(start + left, to_right, rows - row);
                    let total = left + load_first::<S, T::Vector<S>>(simd, right, rows - row);
                    start = next_start(&mut open, pair, [start, total]);
                }
            }
        }
    }
}
