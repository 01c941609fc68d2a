//! The portable kernel: products of packed operands on tiles, for any GPU with matrix units.
//!
//! A block copies the operands into a ring of stages, and each warp multiplies its own part of the tile.
//! The sums are taken in the Hopper pipeline's order, so on an H100 the two give the same bits.

use half::{bf16, f16};
use ulpine_kernel::prelude::*;
use ulpine_kernel::tile::*;
use ulpine_kernel::{Rounding, Vendor};

use super::feed::Feed;
use super::layout::{CORE, Encoding, LOW_SCALE, STEP};
use super::ring::Ring;
use super::slices::{self, SLICE_LEN, Totals, WarpSums};
use super::tiling::{TensorKernel, Tiling, Work, shared_room};

/// The side of the tiles that warps multiply.
const SIDE: u32 = 16;

type Sums = Tile<Accumulator, f32, SIDE, SIDE>;

/// How a block divides its tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Warps {
    /// Warps down and across.
    pub grid: [u32; 2],
    /// Values of K in a stage: a step, or half of one.
    pub depth: u32,
    /// Blocks on each multiprocessor.
    pub resident: u32,
}

impl Warps {
    pub(super) fn count(&self) -> u32 {
        self.grid[0] * self.grid[1]
    }

    fn stage_len(&self, tile: [u32; 2], encoding: Encoding) -> u32 {
        encoding.planes() * (tile[0] + tile[1]) * self.depth
    }

    fn stages(&self, tile: [u32; 2], encoding: Encoding, target: &Target) -> u32 {
        Ring::stages_in(shared_room(target, self.resident), 2 * self.stage_len(tile, encoding), target)
    }

    /// Whether the target has the shared memory and the registers.
    pub(super) fn suit(&self, tile: [u32; 2], encoding: Encoding, target: &Target) -> bool {
        let threads = self.count() * target.lanes;
        let sums = encoding.products() * tile[0] * tile[1] / threads;
        let (staged, operands) = (self.stage_len(tile, encoding) / 2 / threads, 56);
        let registers = sums + operands + if target.asynchronous_copies { 0 } else { staged };
        let copies_evenly = tile[0].min(tile[1]) * self.depth / CORE >= threads;
        // A multiprocessor has 256 registers for each of 8 warps, or of 16 where AMD's warps are narrow.
        let full_warps = if target.vendor == Vendor::Amd { 512 / target.lanes } else { 8 };
        let most = 256.min(256 * full_warps / self.count() / self.resident);
        registers <= most && copies_evenly && self.stages(tile, encoding, target) >= 2
    }
}

pub(super) fn kernel(spec: &TensorKernel, warps: Warps, target: &'static Target) -> Result<Kernel, BuildError> {
    build("matmul_portable", target, Block::of(warps.count() * target.lanes).resident(warps.resident), || {
        match spec.encoding.element() {
            DType::BF16 => Portable::<bf16>::declare(spec, warps).run(),
            _ => Portable::<f16>::declare(spec, warps).run(),
        }
    })
}

/// The kernel's parameters and shared memory.
struct Portable<'a, E> {
    spec: &'a TensorKernel,
    warps: Warps,
    tiling: Tiling,
    stages: u32,
    /// The stages. Between segments, the warps' slices lie here too.
    memory: Shared<E>,
}

/// One side's tiles for 16 lines and 16 values of K.
struct Factors<R, E> {
    high: Tile<R, E, SIDE, SIDE>,
    /// The high and low parts in turn, where A starts with low and B with high.
    mixed: Option<[Tile<R, E, SIDE, SIDE>; 2]>,
}

impl<'a, E: Factor<Sum = f32, Stored = E> + Element> Portable<'a, E> {
    fn declare(spec: &'a TensorKernel, warps: Warps) -> Self {
        let stages = warps.stages(spec.shape.tile, spec.encoding, target());
        let len = (stages * warps.stage_len(spec.shape.tile, spec.encoding)).max(warps.count() * 2 * SLICE_LEN);
        Portable { spec, warps, tiling: Tiling::declare(spec), stages, memory: shared_array("stages", len) }
    }

    fn run(&self) {
        let feed = Feed::new(self.spec, self.warps, &self.tiling, self.stages);
        await_previous_kernel();
        release_next_kernel();
        self.tiling.for_each_tile(|tile| {
            self.tiling
                .for_each_segment(tile, |steps, ends| self.finish(tile, &self.multiply(&feed, tile, steps), ends));
        });
    }

    /// The rows (side 0) or columns (side 1) of each warp.
    fn lines_each(&self, side: usize) -> u32 {
        self.spec.shape.tile[side] / self.warps.grid[side]
    }

    /// The first of this warp's rows and columns in the tile.
    fn corner(&self, thread: Val<u32>) -> [Val<u32>; 2] {
        let (warp, across) = (thread / target().lanes, self.warps.grid[1]);
        [warp / across * self.lines_each(0), warp % across * self.lines_each(1)]
    }

    fn stage(&self, slot: Val<u32>) -> Shared<E> {
        self.memory.at(slot * self.warps.stage_len(self.spec.shape.tile, self.spec.encoding))
    }

    /// The warp's lines from `line` on, and its values of K from `k` on.
    fn factors<R: Role<E> + FactorRole>(&self, slot: Val<u32>, line: u32, k: u32) -> Factors<R, E> {
        let (side, depth) = (R::INDEX, self.warps.depth);
        let chunks = Chunks { line_stride: CORE, group_stride: CORE * depth, chunk_stride: Some(CORE * CORE) };
        let ours = self.stage(slot).at(self.corner(thread_index())[side] * depth);
        let load = |plane| Tile::load_chunks(ours, chunks, [self.spec.lines_before(side, plane) + line, k]);
        let high = load(0);
        // The two cross products of each K must meet before any rounding, so that A·Aᵀ is exactly symmetric.
        let [first, second] = [1 - side as u32, side as u32];
        let mixed = (self.spec.encoding == Encoding::Split).then(|| match target().matrix.rounding {
            // Here a whole instruction's products do. Reading a core of each plane is faster than moving registers.
            Rounding::Truncating { block: SIDE, .. } => {
                let both = Chunks { chunk_stride: Some(self.spec.shape.tile[side] * depth), ..chunks };
                let start = [self.spec.lines_before(side, first) + line, 0];
                [k, k + CORE].map(|k| Tile::load_chunks(ours.plus(k * CORE), both, start))
            }
            _ => {
                let planes = [&high, &load(1)];
                planes[first as usize].interleave(planes[second as usize])
            }
        });
        Factors { high, mixed }
    }

    /// Adds 16 values of K to the high and the cross products, which are listed row by row.
    fn multiply_slice(&self, slot: Val<u32>, k: u32, high: &[Sums], cross: &[Sums], after_row: &mut dyn FnMut()) {
        let lines = (0..self.lines_each(1)).step_by(SIDE as usize);
        let columns = Vec::from_iter(lines.map(|line| self.factors::<B>(slot, line, k)));
        for (row, first) in (0..).zip((0..high.len()).step_by(columns.len())) {
            let a = self.factors::<A>(slot, row * SIDE, k);
            high[first..].iter().zip(&columns).for_each(|(sums, b)| sums.multiply_add(&a.high, &b.high));
            for (half, a) in a.mixed.iter().flatten().enumerate() {
                let halves = columns.iter().flat_map(|b| &b.mixed).map(|mixed| &mixed[half]);
                cross[first..].iter().zip(halves).for_each(|(sums, b)| sums.multiply_add(a, b));
            }
            after_row();
        }
    }

    /// The warp's sums over one segment.
    fn multiply(&self, feed: &Feed, tile: &Work, [first, end]: [Val<u32>; 2]) -> Vec<Sums> {
        let (depth, is_split) = (self.warps.depth, self.spec.encoding == Encoding::Split);
        let (parts, sources) = (STEP / depth, feed.begin(tile));
        let start = |copies: &mut Copies, i: usize, number, slot| {
            feed.fetch(copies, sources[i], [number, end * parts], (slot, self.stage(slot).cast_pointer()));
        };
        let ring = Ring::new(self.stages, sources.len());
        ring.fill(|copies, i, slot| start(copies, i, first * parts + slot, constant(slot)));

        let [down, across] = [0, 1].map(|side| self.lines_each(side) / SIDE);
        let zeros = |wanted: bool| Vec::from_iter((0..down * across).filter(|_| wanted).map(|_| Sums::zeros()));
        let (sums, cross) = (zeros(true), zeros(is_split));
        for_range(first, end, |step| {
            // Matrix units round poorly, so under `fp32` the high product starts afresh at every step.
            let fresh = zeros(is_split);
            let high = if is_split { &fresh } else { &sums };
            for part in 0..parts {
                let later = step * parts + part + ring.ahead();
                let multiply = |slot, copy_some: &mut dyn FnMut()| {
                    feed.await_slot(slot);
                    for k in (0..depth).step_by(SIDE as usize) {
                        self.multiply_slice(slot, k, high, &cross, copy_some);
                    }
                };
                let rows = (depth / SIDE * down) as usize;
                ring.turn(rows, |copies, i, slot| start(copies, i, later, slot), multiply);
            }
            sums.iter().zip(&fresh).for_each(|(sums, high)| sums.combine(high, |sum, high| sum + high));
        });
        ring.drain();
        for (sums, cross) in sums.iter().zip(&cross) {
            sums.combine(cross, |sum, cross| cross.mul_add(1.0 / LOW_SCALE, sum));
        }
        sums
    }

    fn finish(&self, tile: &Work, sums: &[Sums], [is_first, is_last]: [Val<bool>; 2]) {
        let (thread, size) = (thread_index().opaque(), [0, 1].map(|side| self.lines_each(side)));
        let (warp, in_tile) = (thread / target().lanes, self.corner(thread));
        let corner = [0, 1].map(|side| tile.corner[side] + in_tile[side]);
        let per_slice = (slices::COLUMNS / SIDE) as usize;
        let write = |number: usize, slice: Shared<f32>| {
            for (i, sums) in (0..).zip(&sums[number * per_slice..][..per_slice]) {
                sums.store(Window::row_major(slice, slices::PITCH).at(0, i * SIDE));
            }
        };
        let sums = WarpSums {
            batch: tile.layer,
            corner,
            slices: [0, 1].map(|side| size[side] / slices::TOUCHING[side]),
            spacing: slices::TOUCHING,
            write: &write,
            slice: self.memory.cast_pointer::<f32>().at(warp * SLICE_LEN),
            totals: Some(Totals {
                first: self.tiling.totals.at((block_index() * self.warps.count() + warp) * (size[0] * size[1])),
                is_first,
                is_last,
            }),
        };
        let guard = self.tiling.guard.as_ref();
        let lines = guard.map(|guard| (guard, [0, 1].map(|side| guard.line(side, tile.batch, corner[side]))));
        sums.finish_in_loop(&self.tiling.epilogue, lines);
    }
}
