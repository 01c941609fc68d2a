//! Kernels for a B with contiguous columns, which they transpose in registers.

use std::mem::MaybeUninit;

use fearless_simd::prelude::*;

use super::super::SEGMENT;
use super::super::matrix::{Matrix, Sum, Vector};
use super::{PAGE_BYTES, Strip, TILE_ROWS, for_rows};
use crate::simd::{LINE_BYTES, Level, MAX_LANES, load_first, on_level, prefetch, prefetch_run, transpose};

/// How far ahead each column of B is fetched, where a vector has too many for the hardware prefetcher.
const AHEAD_BYTES: usize = 512;

/// Columns that lie a multiple of this apart overfill sets of the first-level cache.
const COLLIDING_BYTES: usize = 2048;

/// Whether a vector fills a cache line.
const fn is_widest<S: Simd>() -> bool {
    <S::u8s as SimdBase<S>>::LEN == LINE_BYTES
}

#[inline(always)]
fn lanes<S: Simd, T: Sum>(_: S) -> usize {
    Vector::<S, T>::LEN
}

/// Multiplies a strip whose B has contiguous columns, transposing it in registers. It starts with a segment, and may
/// have several.
///
/// # Safety
/// As for [`multiply_by_rows`](super::multiply_by_rows), with at most [`TILE_ROWS`] rows, which are contiguous in A.
#[inline(never)]
pub(in crate::ops::matmul::cpu) unsafe fn multiply_by_columns<T: Sum>(level: Level, strip: &Strip<T>) {
    // SAFETY: the caller's promise, and the row count that is chosen covers the strip.
    on_level!(level, simd => unsafe { for_rows!(strip.rows, dots::<_, T>(simd, *strip)) });
}

/// # Safety
/// As for [`multiply_by_columns`].
#[inline(always)]
unsafe fn dots<S: Simd, T: Sum, const ROWS: usize>(simd: S, strip: Strip<T>) {
    let (lanes, segments) = (Vector::<S, T>::LEN, strip.depth.div_ceil(SEGMENT).max(1));
    // Columns a power of two apart share a set of the cache, and a line that two loads split is fetched twice.
    let collides = (strip.b.column_stride.unsigned_abs() * size_of::<T>()).is_multiple_of(COLLIDING_BYTES);
    let head = if collides { strip.b.pointer.align_offset(lanes * size_of::<T>()) % lanes } else { 0 };
    // A lone chain waits for each step. A second fills the gaps, unless transposing the widest vectors already does.
    let pairs = const { ROWS == 1 && !is_widest::<S>() };
    let mut column = 0;
    // With one square to each vector of columns, a loop with nothing else to decide is several times as fast.
    if strip.depth <= lanes {
        column = strip.columns - strip.columns % lanes;
        // SAFETY: these vectors are whole, and the bound covers the depth.
        unsafe {
            match strip.depth <= lanes / 2 {
                true => short_dots::<S, T, ROWS>(simd, &strip, column, lanes / 2),
                false => short_dots::<S, T, ROWS>(simd, &strip, column, lanes),
            }
        }
    }
    while column < strip.columns {
        let is_wide = pairs && !collides && column + 2 * lanes <= strip.columns;
        let mut segment = 0;
        while segment < segments {
            let k = segment * SEGMENT;
            // Two segments of the same columns use other sets of the cache, but defeat its own prefetcher.
            let is_long =
                pairs && !is_wide && (!strip.prefetch || strip.is_one_run()) && k + 2 * SEGMENT <= strip.depth;
            // SAFETY: each start is that of a segment in a column of the strip, and a pair's segments are equally long.
            unsafe {
                if is_wide || is_long {
                    let second = if is_wide { [k, column + lanes] } else { [k + SEGMENT, column] };
                    dot_segment::<S, T, ROWS, 2>(simd, &strip, [[k, column], second], head);
                } else {
                    dot_segment::<S, T, ROWS, 1>(simd, &strip, [[k, column]], head);
                }
            }
            segment += 1 + usize::from(is_long);
        }
        column += lanes << usize::from(is_wide);
    }
}

/// [`dots`] for the first `columns`. With `most` in sight, the compiler leaves out the shuffles for later steps.
///
/// # Safety
/// As for [`multiply_by_columns`]. The columns fill whole vectors, and the depth is no more than `most` or a square's.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
unsafe fn short_dots<S: Simd, T: Sum, const ROWS: usize>(simd: S, strip: &Strip<T>, columns: usize, most: usize) {
    let lanes = Vector::<S, T>::LEN;
    for column in (0..columns / lanes).map(|vector| vector * lanes) {
        let mut chains = [Vector::<S, T>::splat(simd, T::default()); ROWS];
        if strip.prefetch && strip.is_one_run() {
            strip.prefetch_later_columns([0, column], strip.depth, lanes);
        }
        // SAFETY: the square has whole columns of the strip, and no more.
        unsafe {
            let right = load_square(simd, strip.b.at(0, column), strip.b.column_stride, lanes, strip.depth);
            advance(&mut chains, strip, right, 0, strip.depth.min(most));
            for row in 0..ROWS {
                strip.deliver(simd, chains[row], row, column, lanes);
            }
        }
    }
}

/// Sums a segment for a vector of columns from each `[k, column]` of `starts`, and delivers those in order. The first
/// square takes only `head` steps, if that is not 0.
///
/// # Safety
/// As for [`multiply_by_columns`]. Every start has as long a segment, and as many of a vector's columns, as the first.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
unsafe fn dot_segment<S: Simd, T: Sum, const ROWS: usize, const STARTS: usize>(
    simd: S,
    strip: &Strip<T>,
    starts: [[usize; 2]; STARTS],
    head: usize,
) {
    let (lanes, stride, b) = (Vector::<S, T>::LEN, strip.b.column_stride, Matrix { row_stride: 1, ..strip.b });
    let (len, columns) = (SEGMENT.min(strip.depth - starts[0][0]), strip.columns - starts[0][1]);
    let mut chains = [[Vector::<S, T>::splat(simd, T::default()); ROWS]; STARTS];
    let mut done = 0;
    // Takes `$steps` steps from every start, from squares that have `$loaded` elements of `$columns` columns.
    macro_rules! take {
        ($steps:expr, $loaded:expr, $columns:expr) => {
            for index in 0..STARTS {
                let (k, column) = (starts[index][0] + done, starts[index][1]);
                // SAFETY: each use stays within `len`, and within the strip's columns.
                unsafe {
                    let right = load_square(simd, b.at(k, column), stride, $columns, $loaded);
                    advance(&mut chains[index], strip, right, k, $steps);
                }
            }
        };
    }
    if head > 0 && len >= lanes {
        take!(head, lanes, columns);
        done = head;
    }
    while done + lanes <= len {
        for [k, column] in starts {
            if strip.is_one_run() {
                strip.prefetch_later_columns([k + done, column], lanes, lanes);
            } else if strip.prefetch && is_widest::<S>() {
                (0..lanes).for_each(|lane| prefetch(b.at(k + done, column + lane).wrapping_byte_add(AHEAD_BYTES)));
            }
        }
        if columns >= lanes {
            take!(lanes, lanes, lanes);
        } else {
            take!(lanes, lanes, columns);
        }
        done += lanes;
    }
    let steps = len - done;
    if strip.is_one_run() {
        starts.into_iter().for_each(|[k, column]| strip.prefetch_later_columns([k + done, column], steps, lanes));
    }
    // With this bound in sight, the compiler leaves out the shuffles for the rest of the square.
    if (1..=lanes / 2).contains(&steps) {
        take!(steps.min(lanes / 2), steps, columns);
    } else if steps > 0 {
        take!(steps, steps, columns);
    }
    for index in 0..STARTS {
        let [k, column] = starts[index];
        let strip = strip.for_segment(k / SEGMENT);
        for row in 0..ROWS {
            // SAFETY: the columns are the strip's, and earlier segments have been delivered.
            unsafe { strip.deliver(simd, chains[index][row], row, column, columns) };
        }
    }
}

/// Takes `steps` steps along each chain, from `k`.
///
/// # Safety
/// The steps lie within the strip's depth, and its rows of A are contiguous and readable.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
unsafe fn advance<S: Simd, T: Sum, const ROWS: usize>(
    chains: &mut [Vector<S, T>; ROWS],
    strip: &Strip<T>,
    right: [Vector<S, T>; MAX_LANES],
    k: usize,
    steps: usize,
) {
    for step in 0..Vector::<S, T>::LEN {
        // Leaving the loop early would keep it from being unrolled, and the square in memory.
        if step < steps {
            for row in 0..ROWS {
                // SAFETY: the caller keeps these steps within the strip's depth.
                let left = unsafe { *strip.a.at(strip.clamp(row), 0).add(k + step) };
                chains[row] = right[step].mul_add_precise(left, chains[row]);
            }
        }
    }
}

/// Sums the first `count` segments of the dot products of `a` with some columns of `b`, one segment in each lane, since
/// so few chains would leave lanes idle. `deliver` takes each column's number and its sums.
///
/// # Safety
/// `count` is from 1 to the number of lanes, and that many whole segments are readable at `a` and in each column, of which
/// there is at least one.
#[inline(never)]
pub(in crate::ops::matmul::cpu) unsafe fn dot_segments<T: Sum>(
    level: Level,
    a: *const T,
    b: Matrix<T>,
    [count, columns]: [usize; 2],
    deliver: &dyn Fn(usize, &[T]),
) {
    // SAFETY: the caller's promise. Whole vectors of segments have a call with a constant count.
    on_level!(level, simd => unsafe {
        match lanes::<_, T>(simd) {
            lanes if lanes == count => segments_in_lanes(simd, a, b, [lanes, columns], deliver),
            _ => segments_in_lanes(simd, a, b, [count, columns], deliver),
        }
    })
}

/// # Safety
/// As for [`dot_segments`].
#[inline(always)]
unsafe fn segments_in_lanes<S: Simd, T: Sum>(
    simd: S,
    a: *const T,
    b: Matrix<T>,
    [count, columns]: [usize; 2],
    deliver: &dyn Fn(usize, &[T]),
) {
    let (lanes, mut left) = (Vector::<S, T>::LEN, [const { MaybeUninit::uninit() }; SEGMENT]);
    let start = |column| if column < columns { b.at(0, column) } else { b.at(lanes * SEGMENT, column - columns) };
    // Sums `$width` columns from `$first`. A lone chain waits for each step, so the first column's gaps are filled by
    // transposing A into `left`, and the others' by a neighbour.
    macro_rules! sum {
        ($first:expr, $width:literal, $transposes_a:literal) => {{
            let mut chains = [Vector::<S, T>::splat(simd, T::default()); $width];
            for k in (0..SEGMENT / lanes).map(|square| square * lanes) {
                // SAFETY: `a` and each column have `count` whole segments, and the first column writes all of `left`.
                unsafe {
                    if $transposes_a {
                        let square = segment_square(simd, [a, a.wrapping_add(lanes * SEGMENT)], k, count);
                        for step in 0..lanes {
                            left[k + step].write(square[step]);
                        }
                    }
                    for (column, chains) in ($first..).zip(&mut chains) {
                        let right = segment_square(simd, [b.at(0, column), start(column + $width)], k, count);
                        for step in 0..lanes {
                            *chains = right[step].mul_add_precise(left[k + step].assume_init(), *chains);
                        }
                    }
                }
            }
            for (column, chains) in ($first..).zip(chains) {
                deliver(column, &chains.as_slice()[..count]);
            }
            $width
        }};
    }
    let mut done = sum!(0, 1, true);
    while done + 1 < columns && !is_widest::<S>() {
        done += sum!(done, 2, false);
    }
    while done < columns {
        done += sum!(done, 1, false);
    }
}

/// The square at `k` of some segments, while its share of those at `next` is fetched in the order that they lie in memory.
///
/// # Safety
/// `count` whole segments are readable at `first`, and the square ends within a segment.
#[inline(always)]
unsafe fn segment_square<S: Simd, T: Sum>(
    simd: S,
    [first, next]: [*const T; 2],
    k: usize,
    count: usize,
) -> [Vector<S, T>; MAX_LANES] {
    let lanes = Vector::<S, T>::LEN;
    prefetch_run(next.wrapping_add(lanes * k), lanes * lanes);
    // SAFETY: each of the `count` runs lies in its own segment.
    unsafe { load_square(simd, first.add(k), SEGMENT as isize, count, lanes) }
}

/// Loads `len` elements from each of `runs` runs that lie `stride` apart, and transposes them. Spare lanes repeat the last.
///
/// # Safety
/// There is a run, and those elements are readable in as many of the runs as a vector has lanes.
#[inline(always)]
unsafe fn load_square<S: Simd, T: Sum>(
    simd: S,
    mut source: *const T,
    stride: isize,
    runs: usize,
    len: usize,
) -> [Vector<S, T>; MAX_LANES] {
    let mut square = [Vector::<S, T>::splat(simd, T::default()); MAX_LANES];
    #[expect(clippy::needless_range_loop, reason = "constant indices keep the array in registers")]
    for run in 0..Vector::<S, T>::LEN {
        // SAFETY: the pointer stops at the last run, and the caller vouches for each.
        square[run] = unsafe { load_first(simd, source, len) };
        source = source.wrapping_offset(if run + 1 < runs { stride } else { 0 });
    }
    transpose(&mut square);
    square
}

impl<T: Sum> Strip<T> {
    /// Whether B's contiguous columns are so short and close that they are fetched ahead as one run.
    #[inline(always)]
    fn is_one_run(&self) -> bool {
        self.b.column_stride.unsigned_abs() < (2 * self.depth).min(PAGE_BYTES / size_of::<T>())
    }

    /// Fetches as much further along [that run](Self::is_one_run) as a vector of columns reads in `steps` from `k`.
    #[inline(always)]
    fn prefetch_later_columns(&self, [k, column]: [usize; 2], steps: usize, lanes: usize) {
        let (stride, least) = (self.b.column_stride, (PAGE_BYTES / size_of::<T>()) as isize);
        let ahead = (2 * lanes as isize * stride.abs()).max(least) * stride.signum();
        prefetch_run(self.b.at(0, column).wrapping_offset(ahead).wrapping_add(k * lanes), steps * lanes);
    }
}
