//! Sums, in the order of the tree, and extremes.

use std::mem::MaybeUninit;
use std::sync::atomic::{Ordering, compiler_fence};

use fearless_simd::prelude::*;

use super::{Forest, Lane, low_bits};
use crate::ops::copy::Grid;
use crate::simd::{load, load_first, on_level, prefetch, store, store_first};

/// Vectors that are combined in registers.
const GROUP: usize = 8;
/// Rows whose last levels are combined together: a multiple of any vector's lanes.
const BATCH: usize = 64;
/// How far ahead lines are fetched where several are read side by side.
const AHEAD_BYTES: usize = 2048;

/// Sums if `SUM`, and otherwise takes the least. Values are flipped while they are in registers.
#[derive(Clone, Copy)]
struct Reducer<S: Simd, T: Lane, const SUM: bool> {
    simd: S,
    flip: T::Vector<S>,
    identity: T::Vector<S>,
}

pub(super) unsafe fn reduce<T: Lane, const SUM: bool>(forest: &Forest, flip: u64, out: Grid, _: Option<Grid>) {
    // SAFETY: the contract of `Fold::run`.
    on_level!(forest.level, simd => unsafe {
        let (reducer, out) = (Reducer::<_, T, SUM>::new(simd, flip), out.pointer.cast());
        if forest.across { reducer.across(forest, out) } else { reducer.along(forest, out) }
    })
}

impl<S: Simd, T: Lane, const SUM: bool> Reducer<S, T, SUM> {
    const LANES: usize = <T::Vector<S>>::LEN;

    #[inline(always)]
    fn new(simd: S, flip: u64) -> Self {
        let identity = T::Vector::<S>::splat(simd, if SUM { T::NOTHING } else { T::GREATEST });
        Self { simd, flip: T::Vector::<S>::splat(simd, T::of_bits(flip)), identity }
    }

    #[inline(always)]
    fn flipped(self, values: T::Vector<S>) -> T::Vector<S> {
        if SUM { values } else { T::xor(values, self.flip) }
    }

    #[inline(always)]
    unsafe fn load(self, from: *const T) -> T::Vector<S> {
        // SAFETY: the caller vouches for a vector.
        let values = unsafe { load(self.simd, from) };
        // The processor prefetches twice as fast from memory if loads stay in the order of their addresses.
        compiler_fence(Ordering::SeqCst);
        self.flipped(values)
    }

    /// `count` values, or as many as fit, padded with the identity.
    #[inline(always)]
    unsafe fn load_first(self, from: *const T, count: usize) -> T::Vector<S> {
        // SAFETY: the caller vouches for them.
        let values = self.flipped(unsafe { load_first(self.simd, from, count) });
        first_lanes::<S, T>(self.simd, count).select(values, self.identity)
    }

    #[inline(always)]
    fn combine(self, a: T::Vector<S>, b: T::Vector<S>) -> T::Vector<S> {
        if SUM { a + b } else { T::least(a, b) }
    }

    /// The next level of the tree over two vectors of nodes.
    #[inline(always)]
    fn pair(self, a: T::Vector<S>, b: T::Vector<S>) -> T::Vector<S> {
        let (even, odd) = a.deinterleave(b);
        self.combine(even, odd)
    }

    /// [`pair`](Self::pair) if the order shows and the nodes lie `ALONG` one row; else no shuffle is needed.
    #[inline(always)]
    fn join<const ALONG: bool>(self, a: T::Vector<S>, b: T::Vector<S>) -> T::Vector<S> {
        if ALONG && SUM && T::IS_FLOAT { self.pair(a, b) } else { self.combine(a, b) }
    }

    /// The tree over the first `count` nodes of a group, which is at least one. It is only as tall as they need, unless
    /// it must be `whole` because it has siblings.
    #[inline(always)]
    fn group<const ALONG: bool>(self, count: usize, whole: bool, node: impl Fn(usize) -> T::Vector<S>) -> T::Vector<S> {
        macro_rules! two {
            ($first:literal) => {
                match count {
                    ..=$first => self.identity,
                    _ => self
                        .join::<ALONG>(node($first), if count > $first + 1 { node($first + 1) } else { self.identity }),
                }
            };
        }
        match count {
            ..=1 if !whole => node(0),
            ..=2 if !whole => two!(0),
            _ => {
                let left = self.join::<ALONG>(two!(0), two!(2));
                if count <= 4 && !whole { left } else { self.join::<ALONG>(left, self.join::<ALONG>(two!(4), two!(6))) }
            }
        }
    }

    /// A row's tree, up to the level that is one vector.
    #[inline(always)]
    unsafe fn row(self, mut nodes: *const T, mut len: usize, scratch: *mut T) -> T::Vector<S> {
        let span = GROUP * Self::LANES;
        // SAFETY: each level is read within `len`, and is written behind where it is read.
        unsafe {
            loop {
                let (groups, rest) = (len / span, len % span);
                for group in 0..groups {
                    let first = nodes.add(group * span);
                    let total = self.group::<true>(
                        GROUP,
                        true,
                        #[inline(always)]
                        |node| self.load(first.add(node * Self::LANES)),
                    );
                    store(self.flipped(total), scratch.add(group * Self::LANES));
                }
                if rest > 0 || groups == 0 {
                    let (first, full) = (nodes.add(groups * span), rest / Self::LANES);
                    let last = self.load_first(first.add(full * Self::LANES), rest % Self::LANES);
                    let total = self.group::<true>(
                        rest.div_ceil(Self::LANES),
                        groups > 0,
                        #[inline(always)]
                        |node| {
                            if node < full { self.load(first.add(node * Self::LANES)) } else { last }
                        },
                    );
                    if groups == 0 {
                        return total;
                    }
                    store(self.flipped(total), scratch.add(groups * Self::LANES));
                }
                (nodes, len) = (scratch, len.div_ceil(span) * Self::LANES);
            }
        }
    }

    #[inline(always)]
    unsafe fn along(self, forest: &Forest, out: *mut T) {
        let [rows, len] = forest.size;
        let mut tops = [const { MaybeUninit::<T::Vector<S>>::uninit() }; BATCH];
        for batch in 0..rows.div_ceil(BATCH) {
            let (first, mut count) = (batch * BATCH, BATCH.min(rows - batch * BATCH));
            // SAFETY: the caller's promise, and only the first `count` of the tops are read.
            unsafe {
                for (row, top) in tops[..count].iter_mut().enumerate() {
                    let values = forest.line::<T>(first + row);
                    top.write(self.row(values, len, forest.scratch.cast()));
                }
                // Each level halves the lanes that a row takes.
                for _ in 0..Self::LANES.ilog2() {
                    for pair in 0..count.div_ceil(2) {
                        let [a, b] = [2 * pair, (2 * pair + 1).min(count - 1)];
                        tops[pair].write(self.pair(tops[a].assume_init(), tops[b].assume_init()));
                    }
                    count = count.div_ceil(2);
                }
                for (vector, top) in tops[..count].iter().enumerate() {
                    store(self.flipped(top.assume_init()), out.add(first + vector * Self::LANES));
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn across(self, forest: &Forest, out: *mut T) {
        let ([mut lines, rows], mut nodes, mut pitch) = (forest.size, forest.line::<T>(0), forest.values.strides[0]);
        let (full, scratch) = (rows / Self::LANES * Self::LANES, forest.scratch.cast::<T>());
        // SAFETY: the caller's promise, and each level is written behind where it is read.
        unsafe {
            loop {
                let groups = lines.div_ceil(GROUP).max(1);
                for group in 0..groups {
                    let (first, count) =
                        (nodes.wrapping_offset((group * GROUP) as isize * pitch), lines - group * GROUP);
                    let to = if groups == 1 { out } else { scratch.add(group * rows) };
                    let at = |node: usize, row: usize| first.wrapping_offset(node as isize * pitch).wrapping_add(row);
                    // Short lines are fetched a group or more ahead.
                    let ahead = match rows * size_of::<T>() {
                        ..=AHEAD_BYTES => (pitch * (GROUP * size_of::<T>()) as isize).max(AHEAD_BYTES as isize),
                        _ => AHEAD_BYTES as isize / 4,
                    };
                    for row in (0..full / Self::LANES).map(|vector| vector * Self::LANES) {
                        let total = self.group::<false>(
                            count,
                            true,
                            #[inline(always)]
                            |node| {
                                prefetch(at(node, row).wrapping_byte_offset(ahead));
                                self.load(at(node, row))
                            },
                        );
                        store(self.flipped(total), to.add(row));
                    }
                    if full < rows {
                        let total = self.group::<false>(
                            count,
                            true,
                            #[inline(always)]
                            |node| self.flipped(load_first(self.simd, at(node, full), rows - full)),
                        );
                        store_first(self.flipped(total), to.add(full), rows - full);
                    }
                }
                if groups == 1 {
                    return;
                }
                (nodes, lines, pitch) = (scratch, groups, rows as isize);
            }
        }
    }
}

#[inline(always)]
fn first_lanes<S: Simd, T: Lane>(simd: S, count: usize) -> <T::Vector<S> as SimdBase<S>>::Mask {
    SimdMask::from_bitmask(simd, low_bits(count))
}
