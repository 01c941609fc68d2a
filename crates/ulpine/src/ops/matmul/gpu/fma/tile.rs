//! One block's tile of an `ieee` product on the FMA units, for any GPU and element type.
//!
//! Each step of K goes from global memory to registers while the last is multiplied, and from there to the other of
//! two shared buffers. Every sum is a chain of FMAs over one segment, and segments are added in order.

use ulpine_kernel::prelude::*;

use super::super::super::SEGMENT;
use super::super::epilogue::{Epilogue, Fragment};
use super::super::params::{Operands, float, sum_type};
use super::super::refined::{GROUP, RefinedSum};
use super::super::slices::{self, PITCH, SLICE_LEN, WarpSums};
use super::stager::{CHUNK, Chunks, Stager, load_run, staged_len, store_run};

/// How a block divides its work. All are powers of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in super::super) struct FmaShape {
    /// The tile's rows and columns.
    pub tile: [u32; 2],
    /// Those of one thread.
    pub each: [u32; 2],
    /// Values of K in one step.
    pub depth: u32,
    /// Blocks that fit one multiprocessor's registers.
    pub resident: u32,
    /// Whether it sums in the [refined](super::super::refined) order, which takes float32 and steps of one group.
    pub refined: bool,
}

/// A thread with more sums than this keeps its totals of finished segments in shared memory.
const TOTALS_IN_REGISTERS: u32 = 32;

impl FmaShape {
    pub(in super::super) const fn threads(&self) -> u32 {
        self.tile[0] / self.each[0] * (self.tile[1] / self.each[1])
    }

    pub(in super::super) fn block(&self, dtype: DType) -> Block {
        Block::of(self.threads()).resident(if dtype == DType::F64 { 2 } else { self.resident })
    }

    /// Its twin in the refined order, if it has few enough sums that their FMAs are not what takes its time.
    pub(in super::super) fn refined(self) -> Option<FmaShape> {
        (self.depth == GROUP && self.each[0] * self.each[1] <= 8).then_some(FmaShape { refined: true, ..self })
    }

    fn buffers_len(&self) -> u32 {
        self.tile.iter().map(|lines| 2 * staged_len(*lines, self.depth)).sum()
    }

    fn shares_totals(&self) -> bool {
        self.each[0] * self.each[1] > TOTALS_IN_REGISTERS
    }

    /// Whether a warp's float32 sums come in whole [slices].
    fn has_slices(&self, dtype: DType, target: &Target) -> bool {
        self.each.iter().all(|each| *each >= CHUNK) && dtype != DType::F64 && target.lanes == 32
    }

    /// An upper bound on the shared memory that a tile takes.
    pub(in super::super) fn shared_bytes(&self, dtype: DType, many_segments: bool) -> u32 {
        let totals = if many_segments && self.shares_totals() { self.tile[0] * self.tile[1] } else { 0 };
        (self.buffers_len() + totals) * sum_type(dtype).size() as u32 + 256
    }
}

/// The shared memory and roles of a block that multiplies tiles.
pub(in super::super) struct FmaTile {
    shape: FmaShape,
    stagers: [Stager; 2],
    /// Those of both stagers.
    buffers: Shared<Untyped>,
    many_segments: bool,
    shared_totals: Option<Shared<Untyped>>,
    /// The thread's first row and column in the tile.
    corner: [Val<u32>; 2],
}

impl FmaTile {
    pub(in super::super) fn new(
        shape: FmaShape,
        operands: &Operands,
        chunks: [Chunks; 2],
        many_segments: bool,
    ) -> FmaTile {
        let sum = sum_type(operands.a.matrices.first.dtype());
        let buffers = shared_array_of("staged operands", sum, shape.buffers_len());
        let stagers = [(0, operands.a, -0.0), (1, operands.b, 0.0)].map(|(side, operand, padding)| {
            let (lines, depth) = (shape.tile[side], shape.depth);
            let buffers = buffers.plus(side as u32 * 2 * staged_len(shape.tile[0], depth));
            Stager {
                operand,
                chunks: chunks[side],
                lines,
                depth,
                threads: shape.threads(),
                buffers,
                padding,
                access: Access::ReadOnly,
            }
        });
        let shared_totals = (many_segments && shape.shares_totals())
            .then(|| shared_array_of("totals", sum, shape.tile[0] * shape.tile[1]));

        // 32 threads cover 4×8 places. Neighbours share B and second neighbours A, which halves the cost of a wide read.
        let (thread, groups_across) = (thread_index(), shape.tile[1] / shape.each[1] / 8);
        let row = thread % 2 + thread / 16 % 2 * 2 + thread / 32 / groups_across * 4;
        let column = thread / 2 % 8 + thread / 32 % groups_across * 8;
        let corner = [row * shape.each[0].min(CHUNK), column * shape.each[1].min(CHUNK)];
        FmaTile { shape, stagers, buffers, many_segments, shared_totals, corner }
    }

    /// Keeps B from pushing other data out of the cache, for a product that reads it only once.
    pub(in super::super) fn stream_b(&mut self) {
        self.stagers[1].access = Access::Streaming;
    }

    /// Where each run of a thread's rows or columns starts, from its corner, and the run's length.
    fn runs(&self, side: usize) -> (Vec<u32>, u32) {
        let run = self.shape.each[side].min(CHUNK);
        let count = self.shape.each[side] / run;
        ((0..count).map(|i| i * self.shape.tile[side] / count).collect(), run)
    }

    /// The thread's values of A and of B at one `k` of a buffer.
    fn read(&self, buffer: Val<u32>, k: u32) -> [Vec<Val<Untyped>>; 2] {
        [0, 1].map(|side| {
            let (stager, (starts, run)) = (&self.stagers[side], self.runs(side));
            let corner = stager.buffers.at(buffer * staged_len(stager.lines, stager.depth) + self.corner[side]);
            let at_k = corner.at(stager.offset(constant(0), constant(k)));
            starts.into_iter().flat_map(|start| load_run(at_k.plus(start), run)).collect()
        })
    }

    /// Sums `k` in `first_k..end_k` for the tile whose corner is `first`, among outputs of `size`. The whole block calls
    /// it. Beside the `ieee` sums come the refined ones, if the shape has them.
    pub(in super::super) fn multiply(
        &self,
        batch: Val<u32>,
        first: [Val<u32>; 2],
        size: [Val<u32>; 2],
        [first_k, end_k]: [Val<i64>; 2],
    ) -> (Fragment, Vec<Val<Untyped>>) {
        let FmaShape { each, depth, .. } = self.shape;
        let dtype = self.buffers.dtype();
        let feeds = [0, 1].map(|side| self.stagers[side].feed(batch, first[side], size[side], first_k));
        let (k_left, buffer) = (Var::new(end_k - first_k), Var::new(0u32));
        // Clamped to what one segment and the step after it can see, so that the inner loop counts in 32 bits.
        let near = |k_left: Val<i64>| k_left.min(2 * SEGMENT as i64).cast::<i32>();

        feeds.iter().for_each(|feed| feed.fetch(near(k_left.get())));
        feeds.iter().for_each(|feed| feed.stage(buffer.get()));
        sync_block();
        let ahead = self.read(buffer.get(), 0).map(|values| values.into_iter().map(Var::new).collect::<Vec<_>>());
        let (outputs, orders) = ((each[0] * each[1]) as usize, 1 + usize::from(self.shape.refined));
        let sums: Vec<_> = (0..orders * outputs).map(|_| Var::new(float(dtype, 0.0))).collect();

        let segment = || {
            let k_left = near(k_left.get());

            let (end, next_k) = (k_left.min(SEGMENT as i32), Var::new(0));
            repeat(|| {
                next_k.update(|k| k + depth as i32);
                feeds.iter().for_each(|feed| feed.fetch(k_left - next_k));
                let mut now = ahead.each_ref().map(|values| values.iter().map(|value| value.get()).collect::<Vec<_>>());
                let mut refined: Vec<_> = sums[outputs..].iter().copied().map(RefinedSum::next_group).collect();
                for k in 1..=depth {
                    // The last values are in registers by now, so their products hide the wait for the next buffer.
                    if k == depth {
                        buffer.update(|buffer| buffer ^ 1);
                        feeds.iter().for_each(|feed| feed.stage(buffer.get()));
                        sync_block();
                    }
                    let next = self.read(buffer.get(), k % depth);
                    outer_product(&sums, &now[0], &now[1]);
                    let pairs = now[0].iter().flat_map(|a| now[1].iter().map(move |b| (a, b)));
                    refined.iter_mut().zip(pairs).for_each(|(sum, (a, b))| sum.add(k - 1, a.typed(), b.typed()));
                    now = next;
                }
                ahead.iter().flatten().zip(now.iter().flatten()).for_each(|(ahead, value)| ahead.set(*value));
                break_if(next_k.get().ge(end));
            });
        };
        if self.many_segments {
            self.add_segments(&sums, k_left, segment);
        } else {
            segment();
        }

        let [row_offsets, column_offsets] = [0, 1].map(|side| {
            let (starts, run) = self.runs(side);
            starts.into_iter().flat_map(|start| start..start + run).collect()
        });
        let (row, column) = (first[0] + self.corner[0], first[1] + self.corner[1]);
        let [sums, refined] =
            [&sums[..outputs], &sums[outputs..]].map(|sums| sums.iter().map(|sum| sum.get()).collect());
        (Fragment { batch, row, column, row_offsets, column_offsets, run: self.runs(1).1 as usize, sums }, refined)
    }

    /// Finishes the sums that [`multiply`](Self::multiply) gave, in a block that multiplies nothing more.
    pub(in super::super) fn finish(&self, sums: &Fragment, epilogue: &Epilogue) {
        if !self.shape.has_slices(self.buffers.dtype(), target()) {
            return epilogue.store(sums, &[]);
        }
        let in_vectors = || epilogue.store_whole_runs(&epilogue.corner(sums.batch, sums.row, sums.column), sums);
        let (each, in_slice) = (self.shape.each, [0, 1].map(|side| self.corner[side] % slices::TOUCHING[side]));
        let write = |number: usize, slice: Shared<f32>| {
            let (across, ours) = (each[1] / CHUNK, slice.at(in_slice[0] * PITCH + in_slice[1]));
            for i in 0..CHUNK {
                let first = (number as u32 / across * CHUNK + i) * each[1] + number as u32 % across * CHUNK;
                store_run(
                    ours.plus(i * PITCH).cast_pointer_to(DType::F32),
                    &sums.sums[first as usize..][..CHUNK as usize],
                );
            }
        };
        // A thread's runs would otherwise be stored value by value, each of which fills a quarter of its sectors.
        let by_rows = || {
            let slices = each.map(|each| each / CHUNK);
            sync_block();
            WarpSums {
                batch: sums.batch,
                corner: [sums.row - in_slice[0], sums.column - in_slice[1]],
                slices,
                spacing: [0, 1].map(|side| self.shape.tile[side] / slices[side]),
                write: &write,
                slice: self.buffers.cast_pointer::<f32>().at(warp_index() * SLICE_LEN),
                totals: None,
            }
            .finish_misaligned(epilogue);
        };
        if_else(epilogue.has_whole_runs(), in_vectors, by_rows);
    }

    /// The same for an epilogue that belongs to the transposed product.
    pub(super) fn finish_turned(&self, sums: &Fragment, epilogue: &Epilogue) {
        let columns = sums.column_offsets.len();
        let turned = Fragment {
            batch: sums.batch,
            row: sums.column,
            column: sums.row,
            row_offsets: sums.column_offsets.clone(),
            column_offsets: sums.row_offsets.clone(),
            run: self.runs(0).1 as usize,
            sums: (0..columns).flat_map(|column| sums.sums[column..].iter().step_by(columns).copied()).collect(),
        };
        epilogue.store(&turned, &[]);
    }

    /// Runs `segment` until no K is left, and leaves the total of its results in `sums`.
    fn add_segments(&self, sums: &[Var<Untyped>], k_left: Var<i64>, segment: impl Fn()) {
        let dtype = self.buffers.dtype();
        // Adding to -0 changes nothing, so the first segment needs no case of its own.
        let nothing = float(dtype, -0.0);
        let next_segment = || {
            sums.iter().for_each(|sum| sum.set(float(dtype, 0.0)));
            k_left.update(|k_left| k_left - SEGMENT as i64);
            break_if(k_left.get().le(0));
        };
        let Some(totals) = self.shared_totals else {
            let totals: Vec<_> = sums.iter().map(|_| Var::new(nothing)).collect();
            repeat(|| {
                segment();
                totals.iter().zip(sums).for_each(|(total, sum)| total.update(|total| total + *sum));
                next_segment();
            });
            return sums.iter().zip(totals).for_each(|(sum, total)| sum.set(total));
        };

        let runs = || {
            let ours = totals.at(thread_index().opaque() * CHUNK);
            (0u32..)
                .zip(sums.chunks(CHUNK as usize))
                .map(move |(i, sums)| (ours.plus(i * CHUNK * self.shape.threads()), sums))
        };
        runs().for_each(|(totals, _)| store_run(totals, &[nothing; CHUNK as usize]));
        repeat(|| {
            segment();
            for (totals, sums) in runs() {
                store_run(
                    totals,
                    &load_run(totals, CHUNK).into_iter().zip(sums).map(|(total, sum)| total + *sum).collect::<Vec<_>>(),
                );
            }
            next_segment();
        });
        runs().for_each(|(totals, sums)| {
            sums.iter().zip(load_run(totals, CHUNK)).for_each(|(sum, total)| sum.set(total))
        });
    }
}

/// Goes back and forth along the rows, so that each FMA shares an operand with the last and spares a register read.
fn outer_product(sums: &[Var<Untyped>], a: &[Val<Untyped>], b: &[Val<Untyped>]) {
    for (i, a) in a.iter().enumerate() {
        for j in (0..b.len()).map(|j| if i % 2 == 0 { j } else { b.len() - 1 - j }) {
            sums[i * b.len() + j].update(|sum| a.mul_add(b[j], sum));
        }
    }
}
