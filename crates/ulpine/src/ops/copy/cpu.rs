//! Strided copies on the host.

use smallvec::SmallVec;

use super::plan::{Axis, Plan};
use super::rectangle::{Grid, TINY_PLANE, copy_rectangle};
use crate::Result;
use crate::simd::{LINE_BYTES, Level, STREAMED_BYTES, finish_streaming, stream};
use crate::threads::Threads;

/// Bytes that are worth a thread.
const GRAIN: usize = 128 << 10;
/// The side of a transposed block, in elements. Its rows' pages all stay in the TLB.
const SIDE: usize = 256;
/// In a shorter run of bytes, too few cache lines are whole for streaming to pay.
const STREAMED_RUN: usize = 1024;

/// # Safety
/// The plan's source is readable, its destination is writable, and they do not overlap.
pub(super) unsafe fn copy(plan: &Plan) -> Result<()> {
    // An element that is gathered takes about as long as 8 bytes of a run.
    let threads =
        Threads::for_work(plan.bytes().max(if plan.inner.is_contiguous() { 0 } else { 8 * plan.elements() }), GRAIN)?;
    // SAFETY: the caller's promise.
    unsafe { copy_on(Level::new(), threads, plan) };
    Ok(())
}

/// # Safety
/// As for [`copy`].
pub(super) unsafe fn copy_on(level: Level, threads: Threads, plan: &Plan) {
    let Plan { inner, element, .. } = plan;
    let (mut across, mut outer, mut beside) = (plan.across, plan.outer.clone(), None);
    let is_scalar = inner.size * element < 16 && across.to != inner.size as i64;
    // A tiny plane costs more to start than to copy, so a longer axis takes the place of its second side.
    if let Some(longest) = (0..outer.len()).max_by_key(|&axis| outer[axis].size)
        && plan.transposes()
        && inner.size * across.size < if is_scalar { 4 * TINY_PLANE } else { TINY_PLANE }
        && outer[longest].size >= TINY_PLANE
    {
        beside = Some(std::mem::replace(&mut across, outer.remove(longest)));
    }
    // What a thread takes at a time. Several parts for each even out their speeds.
    let parts = if threads.count() > 1 { 8 * threads.count() } else { 1 };
    let grain = (plan.bytes() / parts).next_multiple_of(LINE_BYTES).clamp(LINE_BYTES, 4 * GRAIN) / element;
    let width = inner.size.min(if plan.transposes() { SIDE.max(SIDE * SIDE / across.size / 4) } else { grain });
    let height = across.size.min(if beside.is_some() {
        SIDE
    } else if plan.transposes() {
        (grain.min(SIDE * SIDE) / width).next_multiple_of(LINE_BYTES).max(LINE_BYTES)
    } else {
        grain / width
    });
    // Blocks are numbered like the digits of an odometer, the destination's densest axis turning fastest.
    let in_steps = |axis: &Axis, step: usize| Axis {
        size: axis.size.div_ceil(step),
        to: axis.to * step as i64,
        from: axis.from * step as i64,
    };
    // The side that was replaced turns faster still, since its blocks share cache lines.
    let (steps, skipped) = ([in_steps(inner, width), in_steps(&across, height)], usize::from(beside.is_some()));
    let digits: SmallVec<[Axis; 6]> = beside.into_iter().chain(steps).chain(outer).collect();
    let (blocks, share) = (digits.iter().map(|digit| digit.size).product(), grain.div_ceil(width * height));

    let streams = inner.is_contiguous() && width * element >= STREAMED_RUN && plan.bytes() >= STREAMED_BYTES;

    let copy_blocks = |first: usize| {
        let mut odometer = Odometer::at(&digits, first);
        for _ in first..usize::min(blocks, first + share) {
            let grid = |address: u64, offset: i64, strides: [i64; 2]| Grid {
                pointer: address.wrapping_add_signed(offset * *element as i64) as *mut u8,
                strides: strides.map(|stride| stride as isize),
            };
            let to = grid(plan.to, odometer.to, [across.to, inner.to]);
            let from = grid(plan.from, odometer.from, [across.from, inner.from]);
            let lines = height.min(across.size - odometer.indices[skipped + 1] * height);
            let len = width.min(inner.size - odometer.indices[skipped] * width);
            // SAFETY: blocks lie in the plan, and no two share an element of the destination.
            unsafe {
                if streams {
                    let starts = (0..lines).map(|line| [to, from].map(|grid| grid.at(*element, [line, 0])));
                    starts.for_each(|[to, from]| stream(level, to, from, len * element));
                } else {
                    copy_rectangle(level, *element, to, from, [lines, len]);
                }
            }
            odometer.advance(&digits);
        }
    };
    threads.share(usize::div_ceil(blocks, share), |_, numbers| {
        numbers.for_each(|number| copy_blocks(number * share));
        finish_streaming();
    });
}

/// An index along each of some axes, and the offsets that they make.
struct Odometer {
    indices: SmallVec<[usize; 6]>,
    to: i64,
    from: i64,
}

impl Odometer {
    fn at(axes: &[Axis], mut position: usize) -> Odometer {
        let mut odometer = Odometer { indices: SmallVec::new(), to: 0, from: 0 };
        for axis in axes {
            let index = position % axis.size;
            position /= axis.size;
            odometer.indices.push(index);
            odometer.to += index as i64 * axis.to;
            odometer.from += index as i64 * axis.from;
        }
        odometer
    }

    #[inline(always)]
    fn advance(&mut self, axes: &[Axis]) {
        for (index, axis) in self.indices.iter_mut().zip(axes) {
            let step = if *index + 1 < axis.size { 1 } else { -(*index as i64) };
            *index = index.wrapping_add_signed(step as isize);
            self.to += step * axis.to;
            self.from += step * axis.from;
            if step == 1 {
                return;
            }
        }
    }
}
