//! SDDMM. Several entries' dot products share each vector, so that every lane has a chain of its own.

use std::convert::identity;

use fearless_simd::prelude::*;

use super::super::Rows;
use super::super::sampled::{CHAINS, RUN_BYTES, Sampled};
use super::{Dense, GRAIN, Real, Scaling, TASKS_PER_THREAD};
use crate::ops::indices::elements;
use crate::simd::{LINE_BYTES, Level, load_first, on_level, prefetch};
use crate::threads::Threads;
use crate::{DType, Result};

/// How many entries ahead the start of a row of `v` is fetched.
const AHEAD: usize = 12;

/// Of vectors that each hold some chains' runs for one entry, makes one for each step along all those runs.
#[inline(always)]
fn by_step<S: Simd, V: SimdBase<S>, const RUN: usize>(mut vectors: [V; RUN]) -> [V; RUN] {
    for _ in 0..RUN.ilog2() {
        let old = vectors;
        for pair in 0..RUN / 2 {
            (vectors[pair], vectors[pair + RUN / 2]) = old[2 * pair].deinterleave(old[2 * pair + 1]);
        }
    }
    vectors
}

/// The dot products of `RUN` pairs of rows, in SDDMM's order. `RUN` is also a run's elements.
///
/// # Safety
/// Each row has `depth` elements.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the chains in registers")]
unsafe fn dots<S: Simd, T: Real, const RUN: usize>(simd: S, [u, v]: [[*const T; RUN]; 2], depth: usize) -> [T; RUN] {
    let (lanes, zero) = (<T::Native<S>>::LEN, T::Native::<S>::splat(simd, T::ZERO));
    let (mut sums, round) = ([zero; CHAINS], CHAINS * RUN);
    let advance = identity(
        #[inline(always)]
        |mut sum: T::Native<S>, k: usize, count: usize| {
            let (mut left, mut right) = ([zero; RUN], [zero; RUN]);
            for entry in 0..RUN {
                // SAFETY: no lane past `depth` is read. The zeros there can change only the sign of a zero.
                unsafe {
                    left[entry] = load_first(simd, u[entry].add(k), count);
                    right[entry] = load_first(simd, v[entry].add(k), count);
                }
            }
            let (left, right) = (by_step(left), by_step(right));
            for step in 0..RUN {
                sum = left[step].mul_add_precise(right[step], sum);
            }
            sum
        },
    );
    for first in (0..depth / round).map(|number| number * round) {
        for vector in 0..round / lanes {
            sums[vector] = advance(sums[vector], first + vector * lanes, lanes);
        }
    }
    for vector in 0..round / lanes {
        let k = depth / round * round + vector * lanes;
        if k < depth {
            sums[vector] = advance(sums[vector], k, (depth - k).min(lanes));
        }
    }
    // Neighbouring chains are added in pairs: first those in one vector, then whole vectors.
    let mut count = CHAINS * RUN / lanes;
    for _ in 0..(lanes / RUN).ilog2() {
        for vector in 0..count {
            let (even, odd) = sums[vector].deinterleave(zero);
            sums[vector] = even + odd;
        }
    }
    while count > 1 {
        count /= 2;
        for vector in 0..count {
            sums[vector] = sums[2 * vector] + sums[2 * vector + 1];
        }
    }
    std::array::from_fn(|entry| sums[0][entry] + T::ZERO)
}

pub(in crate::ops::sparse) fn sample(rows: &Rows, job: &Sampled) -> Result<()> {
    fn typed<T: Real, const RUN: usize>(rows: &Rows, job: &Sampled) -> Result<()> {
        let (offsets, indices) = (elements::<u32>(&rows.offsets), elements::<u32>(&rows.indices));
        let (origins, values) = (job.origins.map(elements::<u32>), job.values.map(elements::<T>));
        let ([u, v, out], depth) = ([job.u, job.v, job.out].map(Dense::of), job.u.shape()[1]);
        let (level, scaling) = (Level::new(), Scaling(T::rounded(job.alpha), T::rounded(job.beta)));
        let threads = Threads::for_work(indices.len() * (2 + depth / 8), GRAIN)?;
        let share = indices.len().div_ceil(threads.count() * TASKS_PER_THREAD);
        threads.for_each((0..indices.len()).step_by(share), |first| {
            on_level!(level, simd => {
                let end = indices.len().min(first + share);
                let mut row = offsets.partition_point(|offset| *offset as usize <= first) - 1;
                for first in (0..(end - first).div_ceil(RUN)).map(|group| first + group * RUN) {
                    let mut pairs = [[std::ptr::null(); RUN]; 2];
                    for (member, entry) in (first..first + RUN).map(|entry| entry.min(end - 1)).enumerate() {
                        while offsets[row + 1] as usize <= entry {
                            row += 1;
                        }
                        (pairs[0][member], pairs[1][member]) = (u.row(row), v.row(indices[entry] as usize));
                        if let Some(&later) = indices.get(entry + AHEAD) {
                            prefetch(v.row::<T>(later as usize));
                            prefetch(v.row::<T>(later as usize).wrapping_byte_add(LINE_BYTES.min(depth * size_of::<T>())));
                        }
                    }
                    // SAFETY: the structure was checked against both operands, whose rows are contiguous.
                    let dots = unsafe { dots::<_, T, RUN>(simd, pairs, depth) };
                    for (entry, dot) in (first..end).zip(dots) {
                        let place = origins.map_or(entry, |origins| origins[entry] as usize);
                        // SAFETY: each entry has its own place in `out`.
                        unsafe { scaling.store(out.row(place), values.map_or(dot, |values| values[place] * dot)) };
                    }
                }
            });
        });
        Ok(())
    }
    match job.out.dtype {
        DType::F64 => typed::<f64, { RUN_BYTES / 8 }>(rows, job),
        _ => typed::<f32, { RUN_BYTES / 4 }>(rows, job),
    }
}
