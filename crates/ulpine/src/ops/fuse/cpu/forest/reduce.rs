//! Sums, in the order of the tree, and extremes.

use std::mem::MaybeUninit;
use std::ops::ControlFlow;
use std::sync::atomic::{Ordering, compiler_fence};

use fearless_simd::prelude::*;

use super::{Forest, Lane, low_bits};
use crate::ops::copy::Grid;
use crate::simd::{Half, load_first, on_level, prefetch, store, store_first, widen_halves};

/// Vectors that are combined in registers.
const GROUP: usize = 8;
/// Rows whose last levels are combined together: a multiple of any vector's lanes.
const BATCH: usize = 64;
/// How far ahead lines are fetched where several are read side by side.
const AHEAD_BYTES: usize = 2048;

/// A type whose values are read into lanes of `T`.
pub(super) trait Leaf<T: Lane>: Copy {
    /// # Safety
    /// `count` values, or a vector's worth if that is fewer, are readable at `from`. Other lanes are zero.
    unsafe fn load<S: Simd>(simd: S, from: *const Self, count: usize) -> T::Vector<S>;
}

impl<T: Lane> Leaf<T> for T {
    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const T, count: usize) -> T::Vector<S> {
        // SAFETY: the caller's promise.
        unsafe { load_first(simd, from, count) }
    }
}

/// A 16-bit float, which is summed as a float32.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Widened<H>(H);

impl<H: Half> Leaf<f32> for Widened<H> {
    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const Self, count: usize) -> S::f32s {
        let (mut wide, lanes) = (S::f32s::splat(simd, 0.0), <S::f32s as SimdBase<S>>::LEN);
        // SAFETY: the caller's promise, and a vector of 16-bit lanes has more of them.
        unsafe {
            if count >= lanes {
                widen_halves::<S, H>(simd, from.cast(), wide.as_mut_slice().as_mut_ptr(), lanes);
            } else {
                let few: S::u16s = load_first(simd, from.cast(), count);
                widen_halves::<S, H>(simd, few.as_slice().as_ptr().cast(), wide.as_mut_slice().as_mut_ptr(), lanes);
            }
        }
        wide
    }
}

/// Sums if `SUM`, and otherwise takes the least. Values are flipped while they are in registers.
#[derive(Clone, Copy)]
struct Reducer<S: Simd, T: Lane, const SUM: bool> {
    simd: S,
    flip: T::Vector<S>,
    identity: T::Vector<S>,
}

pub(super) unsafe fn reduce<T: Lane, E: Leaf<T>, const SUM: bool>(
    forest: &Forest,
    flip: u64,
    out: Grid,
    _: Option<Grid>,
) {
    // SAFETY: the contract of `Fold::run`.
    on_level!(forest.level, simd => unsafe {
        let (reducer, out) = (Reducer::<_, T, SUM>::new(simd, flip), out.pointer.cast());
        if forest.across { reducer.across::<E>(forest, out) } else { reducer.along::<E>(forest, out) }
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
    unsafe fn load<E: Leaf<T>>(self, from: *const E) -> T::Vector<S> {
        // SAFETY: the caller vouches for a vector.
        let values = unsafe { E::load(self.simd, from, Self::LANES) };
        // The processor prefetches twice as fast from memory if loads stay in the order of their addresses.
        compiler_fence(Ordering::SeqCst);
        self.flipped(values)
    }

    /// `count` values, or as many as fit, padded with the identity.
    #[inline(always)]
    unsafe fn load_first<E: Leaf<T>>(self, from: *const E, count: usize) -> T::Vector<S> {
        // SAFETY: the caller vouches for them.
        let values = self.flipped(unsafe { E::load(self.simd, from, count) });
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

    /// Some levels of a row's tree. Gives the level that is one vector, or else how many nodes it has written to `scratch`.
    #[inline(always)]
    unsafe fn climb<E: Leaf<T>>(
        self,
        nodes: *const E,
        len: usize,
        scratch: *mut T,
    ) -> ControlFlow<T::Vector<S>, usize> {
        let span = GROUP * Self::LANES;
        let (groups, rest) = (len / span, len % span);
        // SAFETY: the nodes are read within `len`, and if they are the scratch it is written behind where it is read.
        unsafe {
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
                    return ControlFlow::Break(total);
                }
                store(self.flipped(total), scratch.add(groups * Self::LANES));
            }
        }
        ControlFlow::Continue(len.div_ceil(span) * Self::LANES)
    }

    /// Whether leaves need code of their own. Otherwise they are the first nodes that the loop over levels takes.
    const fn widens<E>() -> bool {
        size_of::<E>() < size_of::<T>()
    }

    #[inline(always)]
    unsafe fn along<E: Leaf<T>>(self, forest: &Forest, out: *mut T) {
        let [rows, len] = forest.size;
        let mut tops = [const { MaybeUninit::<T::Vector<S>>::uninit() }; BATCH];
        for batch in 0..rows.div_ceil(BATCH) {
            let (first, mut count) = (batch * BATCH, BATCH.min(rows - batch * BATCH));
            // SAFETY: the caller's promise, and only the first `count` of the tops are read.
            unsafe {
                for (row, top) in tops[..count].iter_mut().enumerate() {
                    let (leaves, scratch) = (forest.line::<E>(first + row), forest.scratch.cast::<T>());
                    let (mut nodes, mut level) = match Self::widens::<E>() {
                        true => (scratch.cast_const(), self.climb(leaves, len, scratch)),
                        false => (leaves.cast(), ControlFlow::Continue(len)),
                    };
                    top.write(loop {
                        match level {
                            ControlFlow::Break(top) => break top,
                            ControlFlow::Continue(len) => {
                                (level, nodes) = (self.climb::<T>(nodes, len, scratch), scratch)
                            }
                        }
                    });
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

    /// Combines groups of `lines` that lie `pitch` apart, into `out` if there is one group and otherwise into `scratch`.
    /// Gives their number.
    #[inline(always)]
    unsafe fn merge<E: Leaf<T>>(
        self,
        nodes: *const E,
        pitch: isize,
        [lines, rows]: [usize; 2],
        [out, scratch]: [*mut T; 2],
    ) -> usize {
        let (groups, full) = (lines.div_ceil(GROUP).max(1), rows / Self::LANES * Self::LANES);
        // Short lines are fetched a group or more ahead.
        let ahead = match rows * size_of::<E>() {
            ..=AHEAD_BYTES => (pitch * (GROUP * size_of::<E>()) as isize).max(AHEAD_BYTES as isize),
            _ => AHEAD_BYTES as isize / 4,
        };
        for group in 0..groups {
            let (first, count) = (nodes.wrapping_offset((group * GROUP) as isize * pitch), lines - group * GROUP);
            let at = |node: usize, row: usize| first.wrapping_offset(node as isize * pitch).wrapping_add(row);
            // SAFETY: the caller's promise, and if the nodes are the scratch it is written behind where it is read.
            unsafe {
                let to = if groups == 1 { out } else { scratch.add(group * rows) };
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
                        |node| self.flipped(E::load(self.simd, at(node, full), rows - full)),
                    );
                    store_first(self.flipped(total), to.add(full), rows - full);
                }
            }
        }
        groups
    }

    #[inline(always)]
    unsafe fn across<E: Leaf<T>>(self, forest: &Forest, out: *mut T) {
        let ([lines, rows], leaves, pitch) = (forest.size, forest.line::<E>(0), forest.values.strides[0]);
        let scratch = forest.scratch.cast::<T>();
        let above = |groups: usize| (groups > 1).then_some((scratch.cast_const(), rows as isize, groups));
        // SAFETY: the caller's promise.
        unsafe {
            let mut level = match Self::widens::<E>() {
                true => above(self.merge(leaves, pitch, forest.size, [out, scratch])),
                false => Some((leaves.cast(), pitch, lines)),
            };
            while let Some((nodes, pitch, lines)) = level {
                level = above(self.merge::<T>(nodes, pitch, [lines, rows], [out, scratch]));
            }
        }
    }
}

#[inline(always)]
fn first_lanes<S: Simd, T: Lane>(simd: S, count: usize) -> <T::Vector<S> as SimdBase<S>>::Mask {
    SimdMask::from_bitmask(simd, low_bits(count))
}
