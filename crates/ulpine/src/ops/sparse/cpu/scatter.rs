//! `index_add` of single values with no sort. Each target's segment is summed where it lies, so the bits are the same.

use half::{bf16, f16};

use super::super::SEGMENT;
use super::Real;
use crate::array::RawArray;
use crate::ops::indices::{elements_mut, for_each_index};
use crate::simd::{Half, Level, on_level};
use crate::{DType, Device, Error, Result};

/// A target's unfinished segment.
#[derive(Clone, Copy)]
#[repr(C)]
struct Open<T> {
    sum: T,
    terms: u32,
}

struct Sums<'a, T> {
    open: &'a mut [Open<T>],
    /// Targets and the sums of their finished segments, in order.
    finished: Vec<(usize, T)>,
}

impl<T: Real> Sums<'_, T> {
    /// `None` if there is no such target.
    #[inline(always)]
    fn add(&mut self, target: usize, value: T) -> Option<()> {
        let open = self.open.get_mut(target)?;
        if open.terms == SEGMENT {
            self.finished.push((target, open.sum));
            *open = Open { sum: T::ZERO, terms: 0 };
        }
        *open = Open { sum: open.sum + value, terms: open.terms + 1 };
        Some(())
    }

    /// Adds up each target's segments in the same way, until one is left.
    fn settle(&mut self) {
        while !self.finished.is_empty() {
            let mut segments = std::mem::take(&mut self.finished);
            for index in 0..segments.len() {
                let target = segments[index].0;
                let last = std::mem::replace(&mut self.open[target], Open { sum: T::ZERO, terms: 0 });
                segments.extend((last.terms > 0).then_some((target, last.sum)));
            }
            segments.into_iter().for_each(|(target, sum)| _ = self.add(target, sum));
        }
    }
}

/// Adds `alpha` times the sums of `source` to `target`; or gives the first position whose index is out of range, and
/// writes nothing. All three have one element in each row, and are ready for use on the CPU.
pub(crate) fn scatter_values([target, index, source]: [&RawArray; 3], alpha: f64) -> Result<Option<usize>> {
    let arrays = [target, index, source];
    match target.dtype {
        DType::F64 => scatter::<f64, f64>(arrays, alpha, |x| x, |x| x),
        DType::F32 => scatter::<f32, f32>(arrays, alpha, |x| x, |x| x),
        DType::F16 => scatter(arrays, alpha, <f16 as Half>::widen, Half::narrow),
        _ => scatter(arrays, alpha, <bf16 as Half>::widen, Half::narrow),
    }
}

fn scatter<E: Copy, T: Real>(
    [target, index, source]: [&RawArray; 3],
    alpha: f64,
    widen: impl Fn(E) -> T,
    narrow: impl Fn(T) -> E,
) -> Result<Option<usize>> {
    let targets = target.shape()[0];
    let room = Device::cpu().zeros_of(DType::U64, &[targets, size_of::<Open<T>>() / 8])?;
    // SAFETY: the room is new, and is that many zeroed segments.
    let open = unsafe { std::slice::from_raw_parts_mut(elements_mut::<u64>(room.raw()).as_mut_ptr().cast(), targets) };
    let mut sums = Sums { open, finished: Vec::new() };
    let most = 2 * (source.shape()[0] / SEGMENT as usize);
    sums.finished.try_reserve(most).map_err(|_| Error::OutOfMemory(format!("cpu has no room for {most} sums")))?;

    let [(to, to_stride), (from, from_stride)] =
        [target, source].map(|array| (array.address as *mut E, array.layout.strides()[0] as isize));
    let fault = for_each_index(index, |position, index| {
        // SAFETY: `source` has an element for each index.
        sums.add(index, widen(unsafe { from.offset(position as isize * from_stride).read() })).is_some()
    });
    if fault.is_none() {
        sums.settle();
        on_level!(Level::new(), _simd => for (row, open) in sums.open.iter().enumerate() {
            // SAFETY: the row is one of `target`'s. Rewriting one that has no terms spares a branch.
            unsafe {
                let out = to.offset(row as isize * to_stride);
                let new = narrow(T::rounded(alpha).fma(open.sum, widen(out.read())));
                out.write(std::hint::select_unpredictable(open.terms > 0, new, out.read()));
            }
        });
    }
    Ok(fault)
}
