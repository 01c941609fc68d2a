//! One thread's work on one block of outputs.
//!
//! A segment of B, as wide as the block, stays in the second-level cache while strips of A pass over it.

use std::ops::Range;

use super::epilogue::{finish, is_bare, room_for_sums};
use super::kernel::{
    ABREAST, PAGE_BYTES, Strip, dot_segments, multiply_abreast, multiply_by_columns, multiply_by_rows,
};
use super::matrix::{Matrix, Stored};
use super::pack::pack;
use super::plan::{Feed, PACKED_ROWS, Plan};
use super::{Job, SEGMENT};
use crate::simd::LINE_BYTES;

/// A rectangle of one matrix of outputs.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub(super) batch: usize,
    pub(super) row: usize,
    pub(super) column: usize,
    pub(super) rows: usize,
    pub(super) columns: usize,
}

/// A product, its plan, and one thread's scratch memory.
pub(super) struct Worker<'a, E: Stored> {
    job: &'a Job<E>,
    plan: &'a Plan,
    packed_a: Matrix<E::Sum>,
    packed_b: Matrix<E::Sum>,
    /// Chains that are part of the way through a segment.
    chains: Matrix<E::Sum>,
    totals: Matrix<E::Sum>,
    /// C, if the segments are added up there and not in `totals`.
    in_place: Option<Matrix<E::Sum>>,
}

impl<'a, E: Stored> Worker<'a, E> {
    /// Lays a worker out at `scratch`. Also returns how many values it takes there, a whole number of cache lines.
    pub(super) fn new(job: &'a Job<E>, plan: &'a Plan, scratch: *mut E::Sum) -> (Self, usize) {
        let mut used = 0;
        let mut take = |rows: usize, row_stride: usize| {
            let matrix = Matrix::row_major(scratch.wrapping_add(used), row_stride);
            used += (rows * row_stride).next_multiple_of(LINE_BYTES / size_of::<E::Sum>());
            matrix
        };
        let (rows, depth) = (plan.block_rows, plan.depth.min(job.k).max(1));
        let width = plan.block_columns.next_multiple_of(plan.lanes);
        let panel = plan.panel.min(width);
        let panels = if plan.feed == Feed::Packed { width.div_ceil(panel) } else { 0 };
        // Threads that kept adding into the same rows of C would take its cache lines from each other.
        let in_place = room_for_sums(job).filter(|_| job.k <= SEGMENT || !plan.shares_rows);
        let keeps_totals = job.k > SEGMENT && in_place.is_none();
        let worker = Self {
            job,
            plan,
            packed_a: take(if plan.pack_a { rows.min(PACKED_ROWS) } else { 0 }, depth.next_multiple_of(plan.lanes)),
            packed_b: Matrix { batch_stride: (depth * panel) as isize, ..take(panels * depth, panel) },
            chains: take(if depth < job.k.min(SEGMENT) { rows } else { 0 }, width),
            totals: take(if keeps_totals { rows } else { rows.min(plan.band) }, width),
            in_place,
        };
        (worker, used)
    }

    /// Computes and stores the outputs of `block`.
    ///
    /// # Safety
    /// The job is valid as for [`multiply`](super::multiply), and the block lies in it and is no larger than the plan's.
    /// No other thread touches this worker's scratch or the block's outputs.
    pub(super) unsafe fn compute(&self, block: Block) {
        // SAFETY: these are all of the job's segments, and the sink is the block's outputs. An empty K has an empty one.
        unsafe { self.sum_segments(block, 0..self.job.k.div_ceil(SEGMENT).max(1), Sink::Outputs) }
    }

    /// Sums each of `segments` over `block`, and hands the sums to `sink`.
    ///
    /// # Safety
    /// As for [`Self::compute`]. The segments are the job's, and the sink has room for them that is this thread's alone.
    pub(super) unsafe fn sum_segments(&self, block: Block, segments: Range<usize>, sink: Sink<E::Sum>) {
        let (k, mut first) = (self.job.k, segments.start);
        if self.plan.feed == Feed::Segments {
            // The last segment may be short, and is the one that finishes the outputs.
            first = segments.end.min((k - 1) / SEGMENT);
            // SAFETY: the feed is the one for it, and every segment but the last is whole.
            unsafe { self.sum_in_lanes(block, segments.start..first, sink) };
        }
        while self.plan.is_abreast && first + ABREAST <= segments.end.min((k - 1) / SEGMENT) {
            // SAFETY: the plan is the one for it, and these segments come before the last, so they are whole.
            unsafe { self.sum_abreast(block, first, sink) };
            first += ABREAST;
        }
        let depth = self.plan.depth;
        let (mut start, end) = (first * SEGMENT, k.min(segments.end * SEGMENT));
        // Where K is empty, the one empty step writes zeros.
        for _ in 0..end.saturating_sub(start).div_ceil(depth).max(usize::from(k == 0)) {
            // SAFETY: the steps come in order, and a depth divides a segment or, for `Feed::Columns`, is whole segments.
            unsafe { self.step(block, start..end.min(start + depth), sink) };
            start += depth;
        }
    }

    /// # Safety
    /// As for [`Self::sum_segments`], with whole segments and [`Feed::Segments`].
    unsafe fn sum_in_lanes(&self, block: Block, segments: Range<usize>, sink: Sink<E::Sum>) {
        let (a, b) = self.operands(block);
        for first in segments.clone().step_by(self.plan.lanes) {
            let (count, k) = (self.plan.lanes.min(segments.end - first), first * SEGMENT);
            let (target, add) = self.target(block, sink, first);
            for row in 0..block.rows {
                // SAFETY: the target covers the block, in a matrix for each segment if they are kept apart. Otherwise it
                // holds earlier segments' sums when `add` is set.
                let deliver = |column: usize, sums: &[E::Sum]| unsafe {
                    if let Sink::Apart { .. } = sink {
                        (0..).zip(sums).for_each(|(lane, &sum)| target.in_batch(lane).at(row, column).write(sum));
                    } else {
                        let total = target.at(row, column);
                        let first = if add { *total + sums[0] } else { sums[0] };
                        total.write(sums[1..].iter().fold(first, |total, &sum| total + sum));
                    }
                };
                let (a, b) = (a.cast().at(row, k), b.cast().starting_at(k, 0));
                // SAFETY: this feed is chosen only for full-width operands that are contiguous along K.
                unsafe { dot_segments(self.plan.level, a, b, [count, block.columns], &deliver) };
            }
        }
    }

    /// # Safety
    /// As for [`Self::sum_segments`], with [`ABREAST`] whole segments from `first` and a plan that takes them so.
    unsafe fn sum_abreast(&self, block: Block, first: usize, sink: Sink<E::Sum>) {
        let ((a, b), (target, add)) = (self.operands(block), self.target(block, sink, first));
        let strip = Strip {
            rows: block.rows,
            columns: block.columns,
            depth: ABREAST * SEGMENT,
            a: a.cast().starting_at(0, first * SEGMENT),
            b: b.cast().starting_at(first * SEGMENT, 0),
            resume: None,
            target,
            add,
            apart: matches!(sink, Sink::Apart { .. }),
            prefetch: self.plan.b_is_far,
            b_ahead: (0, 0),
        };
        // SAFETY: such a plan has full-width operands and a B with contiguous rows, and the target covers the block.
        unsafe { multiply_abreast(self.plan.level, &strip) }
    }

    /// Advances every chain of the block over `ks`.
    ///
    /// # Safety
    /// As for [`Self::sum_segments`]. `ks` is no longer than the plan's depth, and lies in one segment unless the feed is
    /// [`Feed::Columns`]. The steps before it that the sink or the chains depend on have been taken.
    unsafe fn step(&self, block: Block, ks: Range<usize>, sink: Sink<E::Sum>) {
        let &Plan { level, panel, feed, pack_a, b_is_far, band, .. } = self.plan;
        let (a, b) = self.operands(block);
        let (a, b, depth) = (a.starting_at(0, ks.start), b.starting_at(ks.start, 0), ks.len());
        let is_last = ks.end == self.job.k;
        let ends_segment = is_last || ks.end.is_multiple_of(SEGMENT);
        let apart = matches!(sink, Sink::Apart { .. });
        let finishes = is_last && !apart && (self.in_place.is_none() || !is_bare(self.job));
        let (target, add) =
            if ends_segment { self.target(block, sink, ks.start / SEGMENT) } else { (self.chains, false) };

        let prefetch = (feed == Feed::Packed && ends_segment) || (feed == Feed::Columns && b_is_far);
        // The strips of a streamed block share the fetching of the next step's rows.
        let has_short_rows = block.columns * size_of::<E>() < PAGE_BYTES;
        let fetches_b =
            feed == Feed::Rows && b_is_far && (block.rows > 1 || has_short_rows) && self.plan.depth < SEGMENT;
        let share = if fetches_b { depth.div_ceil(block.rows.div_ceil(band)) } else { 0 };
        let multiply = if matches!(feed, Feed::Packed | Feed::Rows) { multiply_by_rows } else { multiply_by_columns };

        // SAFETY: each band lies in the block, and `new` made room to pack and sum the plan's largest. An operand is read in
        // place only if it holds sums, and B only along the axis that its feed found contiguous.
        unsafe {
            let b = if feed == Feed::Packed {
                pack(level, b, [depth, block.columns], self.packed_b);
                self.packed_b
            } else {
                Matrix { batch_stride: panel as isize, ..b.cast() }
            };
            for row in (0..block.rows.div_ceil(band)).map(|index| index * band) {
                let rows = band.min(block.rows - row);
                if pack_a && row.is_multiple_of(PACKED_ROWS) {
                    pack(level, a.starting_at(row, 0), [PACKED_ROWS.min(block.rows - row), depth], self.packed_a);
                }
                let a =
                    if pack_a { self.packed_a.starting_at(row % PACKED_ROWS, 0) } else { a.cast().starting_at(row, 0) };
                // A lone segment's sums are finished at once, so every band can use the same few rows.
                let target = target.starting_at(if finishes && !add && self.in_place.is_none() { 0 } else { row }, 0);
                let b_ahead = (depth + row / band * share, share);
                let resume = (!ks.start.is_multiple_of(SEGMENT)).then(|| self.chains.starting_at(row, 0));
                multiply(
                    level,
                    &Strip { rows, columns: block.columns, depth, a, b, resume, target, add, apart, prefetch, b_ahead },
                );
                if finishes {
                    finish(level, self.job, Block { row: block.row + row, rows, ..block }, target);
                }
            }
        }
    }

    fn operands(&self, block: Block) -> (Matrix<E>, Matrix<E>) {
        let Job { a, b, .. } = self.job;
        (a.in_batch(block.batch).starting_at(block.row, 0), b.in_batch(block.batch).starting_at(0, block.column))
    }

    /// Where the sums of `segment` go, and whether they are added to what is there.
    fn target(&self, block: Block, sink: Sink<E::Sum>, segment: usize) -> (Matrix<E::Sum>, bool) {
        match sink {
            Sink::Outputs => {
                let in_c = self.in_place.map(|c| c.in_batch(block.batch).starting_at(block.row, block.column));
                (in_c.unwrap_or(self.totals), segment > 0)
            }
            Sink::Apart { sums, first } => (sums.in_batch(segment - first), false),
        }
    }
}

/// What becomes of the segments' sums.
#[derive(Clone, Copy)]
pub(super) enum Sink<T> {
    /// They are added in order, and finished.
    Outputs,
    /// They are kept, as a batch that starts with segment `first`.
    Apart { sums: Matrix<T>, first: usize },
}
