//! How the portable kernel gets packed operands into its stages, whose planes are `[line / 8][k / 8]` of cores.

use ulpine_kernel::hopper::{Mbarrier, proxy_fence};
use ulpine_kernel::prelude::*;

use super::layout::{BLOCK_BYTES, CORE, GROUP, STEP};
use super::portable::Warps;
use super::tiling::{TensorKernel, Tiling, Work};

/// Elements in a block of the packed layout, and the *bands* of 8 lines in it.
const BLOCK_LEN: u32 = BLOCK_BYTES / 2;
const BANDS: u32 = GROUP / CORE;

pub(super) struct Feed<'a> {
    spec: &'a TensorKernel,
    warps: Warps,
    tiling: &'a Tiling,
    /// With bulk copies, each slot's barrier, and a bit for the parity of its next phase.
    ///
    /// They are much faster, because threads' own copies take turns with the reads of shared memory.
    bulk: Option<(Mbarrier, Var<u32>)>,
}

/// One of a thread's copies. An offset is in two parts, since the constant one needs no register.
#[derive(Clone, Copy)]
pub(super) struct Source {
    plane: Global<u16>,
    first_block: Val<u32>,
    in_block: (Val<u32>, u32),
    in_stage: (Val<u32>, u32),
}

impl TensorKernel {
    fn blocks_in_step(&self) -> u32 {
        self.lines_before(1, self.encoding.planes()) / GROUP
    }
}

impl<'a> Feed<'a> {
    pub(super) fn new(spec: &'a TensorKernel, warps: Warps, tiling: &'a Tiling, stages: u32) -> Feed<'a> {
        let in_bulk = target().bulk_copies && warps.depth == STEP && spec.blocks_in_step() <= warps.count();
        let bulk = in_bulk.then(|| {
            let full = Mbarrier::array("full", stages);
            when(thread_index().lt(stages), || full.at(thread_index()).init(spec.blocks_in_step()));
            (full, Var::new(0))
        });
        Feed { spec, warps, tiling, bulk }
    }

    /// Waits until the block is done with the stages' memory, and gives this thread's copies for each stage of a tile.
    pub(super) fn begin(&self, tile: &Work) -> Vec<Source> {
        self.bulk.inspect(|_| proxy_fence());
        sync_block();
        let thread = thread_index().opaque();
        if self.bulk.is_none() {
            return self.sources(tile, thread, self.warps.count() * target().lanes / self.warps.depth);
        }
        // Each warp's first thread copies one block.
        let (warp, blocks) = (thread / target().lanes, self.sources(tile, constant(0), BANDS));
        let first = Source { in_stage: (warp * BLOCK_LEN, 0), ..blocks[0] };
        vec![blocks.iter().fold(first, |others, block| {
            let is_ours = warp.eq(block.in_stage.1 / BLOCK_LEN);
            let first_block = select(is_ours, block.first_block, others.first_block);
            Source { plane: select(is_ours, block.plane, others.plane), first_block, ..others }
        })]
    }

    /// A thread copies one line of a core at a time, and `depth` threads a band.
    fn sources(&self, tile: &Work, thread: Val<u32>, bands_at_once: u32) -> Vec<Source> {
        let depth = self.warps.depth;
        let in_block = thread / depth % BANDS * (CORE * STEP) + thread % depth * CORE;
        let ours = if bands_at_once > BANDS { thread / depth / BANDS } else { constant(0) };
        let mut sources = Vec::new();
        for (side, (operand, plane_len)) in self.tiling.operands.iter().enumerate() {
            for first_band in (0..self.spec.shape.tile[side] / CORE).step_by(BANDS.max(bands_at_once) as usize) {
                let group = operand.first_group(tile.batch) + self.tiling.group(tile, side, ours + first_band / BANDS);
                for plane in 0..self.spec.encoding.planes() {
                    let first_line = self.spec.lines_before(side, plane) + first_band * CORE;
                    sources.extend((0..BANDS).step_by(bands_at_once as usize).map(|band| Source {
                        plane: operand.first.cast_pointer().at(*plane_len * u64::from(plane)),
                        first_block: group * self.tiling.steps,
                        in_block: (in_block, band * CORE * STEP),
                        in_stage: (thread * CORE, (first_line + band * CORE) * depth),
                    }));
                }
            }
        }
        sources
    }

    /// Starts one copy of the stage of this `number` along K into a slot, if that comes before the `end`.
    pub(super) fn fetch(
        &self,
        copies: &mut Copies,
        Source { plane, first_block, in_block, in_stage }: Source,
        [number, end]: [Val<u32>; 2],
        (slot, stage): (Val<u32>, Shared<u16>),
    ) {
        // Past the end, threads' own copies fetch the last stage again, which is cheaper than a branch.
        let (clamped, parts) = (number.min(end - 1), STEP / self.warps.depth);
        let block = plane.at((first_block + clamped / parts).cast::<u64>() * u64::from(BLOCK_LEN));
        let from = block.at(clamped % parts * (self.warps.depth * CORE) + in_block.0).plus(in_block.1);
        let to = stage.at(in_stage.0).plus(in_stage.1);
        let Some((full, _)) = self.bulk else { return copies.start(to, from, CORE as usize) };
        when(number.lt(end) & lane_index().eq(0) & warp_index().lt(self.spec.blocks_in_step()), || {
            full.at(slot).arrive_expecting(BLOCK_BYTES);
            full.at(slot).bulk_copy(to, from, BLOCK_BYTES, None);
        });
    }

    /// Waits for a slot's bulk copies, if there are any.
    pub(super) fn await_slot(&self, slot: Val<u32>) {
        if let Some((full, phases)) = self.bulk {
            full.at(slot).wait(phases.get() >> slot & 1);
            phases.update(|phases| phases ^ (constant(1u32) << slot));
        }
    }
}
