//! The register kernels. In each of them a lane holds one chain of FMAs, in ascending k.

use std::mem::MaybeUninit;

use fearless_simd::prelude::*;

use super::SEGMENT;
use super::matrix::{Matrix, Sum, Vector};
use crate::simd::{LINE_BYTES, Level, MAX_LANES, load_first, on_level, prefetch, prefetch_run, store_first, transpose};

/// Rows of a register tile. Six by four vectors fill 32 registers, and six by two fill 16.
pub(super) const TILE_ROWS: usize = 6;

/// The processor prefetches by itself only within one of these.
pub(super) const PAGE_BYTES: usize = 4096;

/// How far ahead each column of B is fetched, where a vector has too many for the hardware prefetcher.
const AHEAD_BYTES: usize = 512;

/// Columns that lie a multiple of this apart overfill sets of the first-level cache.
const COLLIDING_BYTES: usize = 2048;

/// Whether a vector fills a cache line.
const fn is_widest<S: Simd>() -> bool {
    <S::u8s as SimdBase<S>>::LEN == LINE_BYTES
}

const fn tile_vectors<S: Simd>() -> usize {
    match <S::u8s as SimdBase<S>>::LEN {
        64 => 4,
        _ if cfg!(target_arch = "aarch64") => 4,
        32 => 2,
        // No FMA instruction: emulating one takes every register.
        _ => 1,
    }
}

#[inline(always)]
fn lanes<S: Simd, T: Sum>(_: S) -> usize {
    Vector::<S, T>::LEN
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
    /// Whether to fetch ahead into the cache: the target and the next rows of A, or else B's contiguous columns.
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

/// Multiplies a strip whose B has contiguous rows, over part or all of one segment. Each panel meets all of A in turn.
///
/// # Safety
/// The strip has a row. Its elements of A, B and `resume` are readable, and those of `target` are this thread's to write,
/// and to read if `add` is set.
#[inline(never)]
pub(super) unsafe fn multiply_by_rows<T: Sum>(level: Level, strip: &Strip<T>) {
    on_level!(level, simd => {
        let mut first = 0;
        while first < strip.rows {
            let left = strip.rows - first;
            let rows = if left < TILE_ROWS { left } else { left - left % TILE_ROWS };
            // SAFETY: these are some of the caller's rows.
            unsafe { for_rows!(rows, panels::<_, T>(simd, strip.rows(first, rows))) };
            first += rows;
        }
    });
}

/// # Safety
/// As for [`multiply_by_rows`].
#[inline(always)]
unsafe fn panels<S: Simd, T: Sum, const ROWS: usize>(simd: S, strip: Strip<T>) {
    let (lanes, widest) = (Vector::<S, T>::LEN, tile_vectors::<S>());
    // So few rows need more than a panel's chains to hide their latency. They get those where panels lie side by side.
    let may_join = const { ROWS <= 2 && tile_vectors::<S>() > 1 } && strip.b.batch_stride == (lanes * widest) as isize;
    let mut column = 0;
    while column < strip.columns {
        let b = strip.b.in_batch(column / (lanes * widest));
        // SAFETY: `b` has the columns from `column` on that a tile takes, and each vector has a column of the strip.
        column += unsafe {
            match (strip.columns - column).div_ceil(lanes) {
                8.. if const { ROWS == 1 } && may_join => tiles::<S, T, ROWS, 8>(simd, &strip, b, column),
                4.. if widest >= 4 || may_join => tiles::<S, T, ROWS, 4>(simd, &strip, b, column),
                3 if widest >= 3 || may_join => tiles::<S, T, ROWS, 3>(simd, &strip, b, column),
                2.. if const { tile_vectors::<S>() >= 2 } => tiles::<S, T, ROWS, 2>(simd, &strip, b, column),
                _ => tiles::<S, T, ROWS, 1>(simd, &strip, b, column),
            }
        };
    }
}

/// All the strip's rows times the panel `b`, which starts at `column`. Returns the width of the tiles.
///
/// # Safety
/// As for [`multiply_by_rows`], and the last of the vectors has a column of the strip.
#[inline(always)]
unsafe fn tiles<S: Simd, T: Sum, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    strip: &Strip<T>,
    b: Matrix<T>,
    column: usize,
) -> usize {
    let lanes = Vector::<S, T>::LEN;
    for k in strip.b_ahead.0..strip.b_ahead.0 + strip.b_ahead.1 {
        prefetch_run(b.at(k, 0), VECTORS * lanes);
    }
    let last = strip.columns - column - (VECTORS - 1) * lanes;
    // Only the tallest tile is ever repeated.
    for index in 0..if ROWS == TILE_ROWS { (strip.rows / ROWS).max(1) } else { 1 } {
        let rows = strip.rows(index * ROWS, strip.rows.clamp(ROWS.max(2) - 1, ROWS));
        if rows.prefetch {
            // A few lines before each tile: more at once would wait for the cache's miss buffers.
            for row in 0..ROWS {
                if column < rows.depth {
                    prefetch_run(rows.a.at(ROWS + row, column), VECTORS * lanes);
                }
                prefetch_run(rows.target.at(row, column), VECTORS * lanes);
            }
        }
        // SAFETY: the last vector stops at the strip's last column. Whole tiles have a call with a constant width.
        unsafe {
            match last >= lanes {
                true => tile::<S, T, ROWS, VECTORS>(simd, &rows, b, column, lanes),
                false => tile::<S, T, ROWS, VECTORS>(simd, &rows, b, column, last),
            }
        }
    }
    VECTORS * lanes
}

/// # Safety
/// As for [`tiles`], with at most `ROWS` rows. The last vector has `last` columns of the strip.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
unsafe fn tile<S: Simd, T: Sum, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    strip: &Strip<T>,
    b: Matrix<T>,
    column: usize,
    last: usize,
) {
    let lanes = Vector::<S, T>::LEN;
    let zero = Vector::<S, T>::splat(simd, T::default());
    let mut chains = [[zero; VECTORS]; ROWS];
    let mut counts = [lanes; VECTORS];
    counts[VECTORS - 1] = last;
    // SAFETY: rows are clamped to the strip's, k is below its depth, and `counts` stops at its last column.
    unsafe {
        if let Some(resume) = strip.resume {
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    let source = resume.at(strip.clamp(row), 0).add(column + vector * lanes);
                    chains[row][vector] = load_first(simd, source, counts[vector]);
                }
            }
        }
        for k in 0..strip.depth {
            let mut right = [zero; VECTORS];
            for vector in 0..VECTORS {
                right[vector] = load_first(simd, b.at(k, 0).add(vector * lanes), counts[vector]);
            }
            for row in 0..ROWS {
                let left = Vector::<S, T>::splat(simd, *strip.a.at(strip.clamp(row), k));
                for vector in 0..VECTORS {
                    chains[row][vector] = left.mul_add_precise(right[vector], chains[row][vector]);
                }
            }
        }
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                strip.deliver(simd, chains[row][vector], row, column + vector * lanes, counts[vector]);
            }
        }
    }
}

/// Multiplies a strip whose B has contiguous columns, transposing it in registers. It starts with a segment, and may
/// have several.
///
/// # Safety
/// As for [`multiply_by_rows`], with at most [`TILE_ROWS`] rows, which are contiguous in A.
#[inline(never)]
pub(super) unsafe fn multiply_by_columns<T: Sum>(level: Level, strip: &Strip<T>) {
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
        let strip = match strip.apart {
            true => Strip { target: strip.target.in_batch(k / SEGMENT), ..*strip },
            false => Strip { add: strip.add || k > 0, ..*strip },
        };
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
pub(super) unsafe fn dot_segments<T: Sum>(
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
