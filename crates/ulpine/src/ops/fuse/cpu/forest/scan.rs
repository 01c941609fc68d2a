//! Running sums, which add whole subtrees, the largest first.

use std::mem::MaybeUninit;

use fearless_simd::prelude::*;

use super::{Forest, Lane};
use crate::ops::copy::Grid;
use crate::simd::{LINE_BYTES, load_first, on_level, prefetch, store_first};

/// More levels than a piece's tree has.
const LEVELS: usize = 24;

pub(super) unsafe fn scan<T: Lane, const INCLUSIVE: bool>(forest: &Forest, _: u64, out: Grid, starts: Option<Grid>) {
    let Some(starts) = starts else { return };
    // SAFETY: the contract of `Fold::run`.
    on_level!(forest.level, simd => unsafe {
        match forest.across {
            true => scan_across::<_, T, INCLUSIVE>(simd, forest, out, starts),
            false => scan_along::<_, T, INCLUSIVE>(simd, forest, out, starts),
        }
    })
}

/// Integers have the same sum in any order, so a row needs no tree.
pub(super) unsafe fn scan_integers<const INCLUSIVE: bool>(forest: &Forest, _: u64, out: Grid, starts: Option<Grid>) {
    let Some(starts) = starts else { return };
    // SAFETY: the contract of `Fold::run`, and each value is read before its place is written.
    unsafe {
        if forest.across {
            return on_level!(forest.level, simd => scan_across::<_, u64, INCLUSIVE>(simd, forest, out, starts));
        }
        for row in 0..forest.size[0] {
            let (from, to) = (forest.line::<u64>(row), out.at(size_of::<u64>(), [row, 0]).cast::<u64>());
            let mut sum = starts.at(size_of::<u64>(), [row, 0]).cast::<u64>().read();
            for at in 0..forest.size[1] {
                let next = sum.wrapping_add(from.add(at).read());
                to.add(at).write(if INCLUSIVE { next } else { sum });
                sum = next;
            }
        }
    }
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

/// Each lane's start plus the lanes before it, and in every lane the total.
#[inline(always)]
fn scan_vector<S: Simd, V: SimdBase<S>>(simd: S, values: V, start: V) -> [V; 2] {
    // Going up, every lane gets its subtree's total. Going down, a right child starts after its sibling.
    let (mut siblings, mut before, mut total) = ([values; 4], start, values);
    for (level, sibling) in siblings.iter_mut().enumerate().take(V::LEN.ilog2() as usize) {
        *sibling = V::from_fn(
            simd,
            #[inline(always)]
            |lane| total[lane ^ (1 << level)],
        );
        total += *sibling;
    }
    for level in (0..V::LEN.ilog2() as usize).rev() {
        let is_right = V::Mask::from_bitmask(simd, [0xaaaa, 0xcccc, 0xf0f0, 0xff00][level]);
        before = is_right.select(before + siblings[level], before);
    }
    [before, total]
}

#[inline(always)]
unsafe fn scan_along<S: Simd, T: Lane, const INCLUSIVE: bool>(simd: S, forest: &Forest, out: Grid, starts: Grid) {
    let ([rows, len], lanes) = (forest.size, <T::Vector<S>>::LEN);
    let mut open = [const { MaybeUninit::uninit() }; LEVELS];
    for row in 0..rows {
        // SAFETY: the caller's promise. No lane past a row's end is touched, and each is read before it is written.
        unsafe {
            let (from, to) = (forest.line::<T>(row), out.at(size_of::<T>(), [row, 0]).cast::<T>());
            let mut start = T::Vector::<S>::splat(simd, starts.at(size_of::<T>(), [row, 0]).cast::<T>().read());
            // The two levels above the vectors are written out, since the loop over the others is hard to predict.
            for group in 0..len.div_ceil(4 * lanes) {
                macro_rules! total_of {
                    ($vector:literal from $start:expr) => {{
                        let at = (4 * group + $vector) * lanes;
                        let values = load_first(simd, from.add(at), len - at);
                        let [before, total] = scan_vector(simd, values, $start);
                        store_first(if INCLUSIVE { before + values } else { before }, to.add(at), len - at);
                        if at + lanes >= len {
                            break;
                        }
                        total
                    }};
                }
                let first = total_of!(0 from start);
                let left = first + total_of!(1 from start + first);
                let third = total_of!(2 from start + left);
                let right = third + total_of!(3 from start + left + third);
                start = next_start(&mut open, group, [start, left + right]);
            }
        }
    }
}

#[inline(always)]
unsafe fn scan_across<S: Simd, T: Lane, const INCLUSIVE: bool>(simd: S, forest: &Forest, out: Grid, starts: Grid) {
    let ([lines, rows], lanes) = (forest.size, <T::Vector<S>>::LEN);
    let mut open = [const { MaybeUninit::uninit() }; LEVELS];
    for row in (0..rows.div_ceil(lanes)).map(|vector| vector * lanes) {
        // SAFETY: the caller's promise; no lane past the last row is touched, and each is read before it is written.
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
                prefetch(left.wrapping_byte_add(2 * LINE_BYTES));
                let left: T::Vector<S> = load_first(simd, left, rows - row);
                store_first(if INCLUSIVE { start + left } else { start }, to_left, rows - row);
                if 2 * pair + 1 < lines {
                    prefetch(right.wrapping_byte_add(2 * LINE_BYTES));
                    let right: T::Vector<S> = load_first(simd, right, rows - row);
                    store_first(if INCLUSIVE { start + left + right } else { start + left }, to_right, rows - row);
                    let total = left + right;
                    start = next_start(&mut open, pair, [start, total]);
                }
            }
        }
    }
}
