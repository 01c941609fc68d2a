//! The Hopper pipeline: products of packed or mapped operands on warpgroup matrix instructions.
//!
//! One thread loads, by bulk copies into a ring of stages. Each computing warpgroup multiplies 64 rows of the tile, and
//! finishes them while the next tile loads.
//!
//! Blocks work alone. Pairs that shared their loads of B by multicast were up to 7% slower, at every size.

use ulpine_kernel::hopper::*;
use ulpine_kernel::prelude::*;

use super::guard::Line;
use super::layout::{BLOCK_BYTES, CORE, CORE_BYTES, Encoding, GROUP, LOW_SCALE, STEP};
use super::slices::{self, SLICE_LEN, Totals, WarpSums};
use super::tiling::{TensorKernel, Tiling, Work, shared_room};

/// Slots of shared memory that the loader fills and the computing warpgroups empty, in turn.
#[derive(Clone, Copy)]
struct Ring {
    slots: u32,
    full: Mbarrier,
    empty: Mbarrier,
}

/// One role's place in a [`Ring`].
struct Cursor {
    ring: Ring,
    slot: Var<u32>,
    lap: Var<u32>,
}

impl Ring {
    fn new(slots: u32, releases: u32) -> Ring {
        let ring = Ring { slots, full: Mbarrier::array("full", slots), empty: Mbarrier::array("empty", slots) };
        when(thread_index().lt(slots), || {
            ring.full.at(thread_index()).init(1);
            ring.empty.at(thread_index()).init(releases);
        });
        ring
    }

    fn cursor(self) -> Cursor {
        Cursor { ring: self, slot: Var::new(0), lap: Var::new(0) }
    }
}

impl Cursor {
    fn advance(&self) -> (Val<u32>, Val<u32>) {
        let (slot, lap) = (self.slot.get(), self.lap.get());
        let wraps = slot.eq(self.ring.slots - 1);
        self.slot.set(select(wraps, 0, slot + 1));
        self.lap.set(select(wraps, lap ^ 1, lap));
        (slot, lap)
    }

    /// Waits for the next slot to be empty, and gives it with the barrier that will count its `bytes`.
    fn next_to_fill(&self, bytes: u32) -> (Val<u32>, Mbarrier) {
        let (slot, lap) = self.advance();
        self.ring.empty.at(slot).wait(lap ^ 1);
        self.ring.full.at(slot).arrive_expecting(bytes);
        (slot, self.ring.full.at(slot))
    }

    fn next_full(&self) -> Val<u32> {
        let (slot, lap) = self.advance();
        self.ring.full.at(slot).wait(lap);
        slot
    }
}

/// The kernel's parameters and shared memory.
struct Pipeline<'a> {
    spec: &'a TensorKernel,
    tiling: Tiling,
    /// The operands that are read where they lie.
    maps: [Option<Mapped>; 2],
    /// With a guard, a ring of the tiles' [`Line`]s.
    lines: Option<(Ring, Shared<f32>)>,
    ring: Ring,
    stages: Shared<Untyped>,
    slices: Shared<f32>,
}

/// Shared memory that is left for the barriers and the guard's lines.
const RESERVED_BYTES: u32 = 7 * 1024;
const MOST_STAGES: u32 = 8;
/// In a warpgroup.
const WARPS: u32 = 4;
/// Values of K in one matrix instruction.
const MMA_DEPTH: u32 = 2 * CORE;

impl TensorKernel {
    fn warpgroups(&self) -> u32 {
        self.shape.tile[0] / GROUP
    }

    /// Bytes of one plane of A's part (side 0) or B's part (side 1) of a stage.
    fn plane_bytes(&self, side: usize) -> u32 {
        self.shape.tile[side] / GROUP * BLOCK_BYTES
    }

    fn stage_bytes(&self) -> u32 {
        self.encoding.planes() * (self.plane_bytes(0) + self.plane_bytes(1))
    }

    fn plane_offset(&self, side: usize, plane: u32) -> u32 {
        self.lines_before(side, plane) / GROUP * BLOCK_BYTES
    }

    fn line_floats(&self) -> u32 {
        2 * (self.shape.tile[0] + self.shape.tile[1])
    }
}

pub(super) fn kernel(spec: &TensorKernel, target: &'static Target) -> Result<Kernel, BuildError> {
    let warpgroups = spec.warpgroups();
    build("matmul_hopper", target, Block::of((1 + warpgroups) * WARPGROUP).resident(spec.shape.resident()), || {
        let pipeline = Pipeline::declare(spec);
        sync_block();

        // Three warpgroups get 168 registers each, too few for the wider tiles unless the loader gives its own up.
        let lends = warpgroups > 1 && spec.encoding.products() * spec.shape.tile[1] >= 256;
        // The shuffle tells the compiler that a warp's threads all take the same side.
        let warp = warp_index().shuffle(0);
        let load = || {
            lends.then(|| shrink_registers(56));
            when(thread_index().eq(0), || pipeline.load());
        };
        let compute = || {
            lends.then(|| grow_registers(224));
            await_previous_kernel();
            pipeline.compute(warp - WARPS);
        };
        if_else(warp.lt(WARPS), load, compute);
    })
}

impl<'a> Pipeline<'a> {
    fn declare(spec: &'a TensorKernel) -> Self {
        let (element, warpgroups) = (spec.encoding.element(), spec.warpgroups());
        let slices_len = warpgroups * WARPS * SLICE_LEN;
        let room = shared_room(target(), spec.shape.resident()) - RESERVED_BYTES - 4 * slices_len;
        let stages = (room / spec.stage_bytes()).min(MOST_STAGES);
        Pipeline {
            spec,
            stages: shared_array_of("stages", element, stages * spec.stage_bytes() / 2),
            slices: shared_array("slices", slices_len),
            ring: Ring::new(stages, warpgroups),
            tiling: Tiling::declare(spec),
            maps: spec.readings.map(|reading| reading.layout().map(|_| Mapped::declare("lines"))),
            lines: spec
                .guarded
                .then(|| (Ring::new(2, warpgroups * WARPGROUP), shared_array("lines", 2 * spec.line_floats()))),
        }
    }

    /// The groups of lines that a tile reads on one side.
    fn groups(&self, tile: &Work, side: usize) -> Vec<Val<u32>> {
        (0..self.spec.shape.tile[side] / GROUP).map(|number| self.tiling.group(tile, side, number)).collect()
    }

    fn load(&self) {
        let spec = self.spec;
        let (stages, lines) = (self.ring.cursor(), self.lines.map(|(ring, _)| ring.cursor()));
        self.tiling.for_each_tile(|tile| {
            let first_blocks = [0, 1].map(|side| {
                let first_group = self.tiling.operands[side].0.first_group(tile.batch);
                self.groups(tile, side)
                    .into_iter()
                    .map(|group| (first_group + group) * self.tiling.steps)
                    .collect::<Vec<_>>()
            });
            await_previous_kernel();
            for_range(tile.first_step, tile.end_step, |step| {
                let (slot, full) = stages.next_to_fill(spec.stage_bytes());
                let stage = self.stages.at(slot * (spec.stage_bytes() / 2));
                for (side, first_blocks) in first_blocks.iter().enumerate() {
                    match self.maps[side] {
                        Some(map) => self.load_mapped(side, map, tile, step, stage, full),
                        None => self.load_packed(side, first_blocks, step, stage, full),
                    }
                }
            });
            if let (Some(guard), Some((_, shared)), Some(lines)) = (&self.tiling.guard, self.lines, &lines) {
                let (slot, full) = lines.next_to_fill(spec.line_floats() * 4);
                let groups = [0, 1]
                    .into_iter()
                    .flat_map(|side| self.groups(tile, side).into_iter().map(move |group| (side, group)));
                for (place, (side, group)) in (0..).zip(groups) {
                    let from = guard.line(side, tile.batch, group * GROUP);
                    full.bulk_copy(
                        shared.at(slot * spec.line_floats() + place * 2 * GROUP),
                        from,
                        GROUP * Line::BYTES,
                        None,
                    );
                }
            }
        });
    }

    fn load_mapped(
        &self,
        side: usize,
        map: Mapped,
        tile: &Work,
        step: Val<u32>,
        stage: Shared<Untyped>,
        full: Mbarrier,
    ) {
        // What only one tile reads should not push other data out of the cache.
        let streams = [self.tiling.epilogue.n, self.tiling.epilogue.m][side].le(self.spec.shape.tile[1 - side]);
        for line in (0..self.spec.shape.tile[side]).step_by(GROUP as usize) {
            let [column, row] = self.spec.readings[side].oriented(step * STEP, tile.corner[side] + line);
            full.box_copy(
                stage.plus(self.spec.plane_offset(side, 0) / 2 + line * STEP),
                map,
                [column, row, tile.batch.min(map.matrices - 1)],
                streams,
            );
        }
    }

    fn load_packed(
        &self,
        side: usize,
        first_blocks: &[Val<u32>],
        step: Val<u32>,
        stage: Shared<Untyped>,
        full: Mbarrier,
    ) {
        let (operand, plane_len, step) =
            (self.tiling.operands[side].0, self.tiling.operands[side].1.opaque(), step.opaque());
        for plane in 0..self.spec.encoding.planes() {
            for (group, first_block) in (0..).zip(first_blocks) {
                let block = (*first_block + step).cast::<u64>() * u64::from(BLOCK_BYTES / 2);
                let from = operand.first.at(plane_len * u64::from(plane) + block);
                let to = stage.plus((self.spec.plane_offset(side, plane) + group * BLOCK_BYTES) / 2);
                full.bulk_copy(to, from, BLOCK_BYTES, None);
            }
        }
    }

    fn compute(&self, warp: Val<u32>) {
        let (group, lines) = (Warpgroup::new(self, warp / WARPS), self.lines.map(|(ring, _)| ring.cursor()));
        let split = (self.spec.encoding == Encoding::Split).then(|| SplitProduct::start(&group));
        self.tiling.for_each_tile(|tile| {
            self.tiling.for_each_segment(tile, |[first, end], ends @ [_, is_last]| {
                let sums = split.as_ref().map_or_else(|| group.multiply(end - first), |split| split.end(end - first));
                // Cross products keep the tensor cores busy while these sums are stored. A kernel that was launched
                // any sooner would stall this one for a microsecond.
                if_else(
                    tile.has_next | !is_last,
                    || split.iter().for_each(|split| split.step(false)),
                    release_next_kernel,
                );
                self.finish(tile, warp, &sums, ends, lines.as_ref());
            });
        });
    }

    fn finish(
        &self,
        tile: &Work,
        warp: Val<u32>,
        sums: &[Val<f32>],
        [is_first, is_last]: [Val<bool>; 2],
        lines: Option<&Cursor>,
    ) {
        let ([rows, columns], thread, warp) = (self.spec.shape.tile, thread_index().opaque(), warp.opaque());
        let write = |number, slice| write_slice(sums, number, slice, thread % 32);
        let warp_sums = WarpSums {
            batch: tile.layer,
            corner: [tile.corner[0] + warp * 16, tile.corner[1]],
            slices: [1, columns / slices::COLUMNS],
            spacing: slices::TOUCHING,
            write: &write,
            slice: self.slices.at(warp * SLICE_LEN),
            totals: Some(Totals {
                first: self.tiling.totals.at((block_index() * rows + warp * 16) * columns),
                is_first,
                is_last,
            }),
        };
        let (Some(guard), Some((ring, shared)), Some(lines)) = (&self.tiling.guard, self.lines, lines) else {
            return warp_sums.finish(sums, &self.tiling.epilogue, None);
        };
        let slot = Var::new(0);
        when(is_last, || slot.set(lines.next_full()));
        let lines = shared.at(slot.get() * self.spec.line_floats());
        warp_sums.finish(sums, &self.tiling.epilogue, Some((guard, [lines.at(warp * 32), lines.plus(2 * rows)])));
        when(is_last, || ring.empty.at(slot.get()).arrive());
    }
}

/// One computing warpgroup, and its place in the ring of stages.
struct Warpgroup<'a> {
    pipeline: &'a Pipeline<'a>,
    number: Val<u32>,
    stages: Cursor,
}

impl<'a> Warpgroup<'a> {
    fn new(pipeline: &'a Pipeline<'a>, number: Val<u32>) -> Self {
        Warpgroup { pipeline, number, stages: pipeline.ring.cursor() }
    }

    fn accumulator(&self) -> Accumulator {
        Accumulator::new(self.pipeline.spec.shape.tile[1])
    }

    /// Tells the loader that this warpgroup is done with a stage.
    fn release(&self, slot: Val<u32>) {
        when((thread_index() % WARPGROUP).eq(0), || self.pipeline.ring.empty.at(slot).arrive());
    }

    /// A core of one side's plane, and the core that lies `k_stride` bytes after it.
    fn operand(&self, slot: Val<u32>, side: usize, plane: u32, core: u32, k_stride: u32) -> MmaOperand {
        let spec = self.pipeline.spec;
        let stage = self.pipeline.stages.at(slot * (spec.stage_bytes() / 2));
        let base = if side == 0 { stage.at(self.number * (BLOCK_BYTES / 2)) } else { stage };
        let (layout, cores) =
            (spec.readings[side].layout(), MmaLayout::Cores { row_stride: STEP / CORE * CORE_BYTES, k_stride });
        let offset = layout.map_or(core * CORE_BYTES, |layout| layout.offset(0, core * CORE));
        MmaOperand { base, offset: spec.plane_offset(side, plane) + offset, layout: layout.unwrap_or(cores) }
    }

    /// Starts the product of a stage's high parts, added to `sums` if it `continues`.
    fn start_high(&self, sums: &Accumulator, slot: Val<u32>, continues: Val<bool>) {
        for core in (0..STEP / MMA_DEPTH).map(|i| 2 * i) {
            let [a, b] = [0, 1].map(|side| self.operand(slot, side, 0, core, CORE_BYTES));
            sums.mma(a, b, if core == 0 { continues } else { constant(true) });
        }
        mma_commit();
    }

    /// The sums of a single product over a segment of that many steps, in the accumulator's order.
    fn multiply(&self, steps: Val<u32>) -> Vec<Val<f32>> {
        let (sums, last_slot) = (self.accumulator(), Var::new(0));
        for_range(0, steps, |step| {
            let slot = self.stages.next_full();
            mma_fence(&[]);
            self.start_high(&sums, slot, step.gt(0));
            mma_wait(1, &[]);
            when(step.gt(0), || self.release(last_slot.get()));
            last_slot.set(slot);
        });
        mma_wait(0, &[&sums]);
        self.release(last_slot.get());
        sums.values()
    }
}

/// The three products of `fp32`, of which the two cross ones run a step ahead.
///
/// Tensor cores truncate as they add, so the high product starts afresh at every step, and joins the sum by an ordinary
/// add while the next cross products run.
struct SplitProduct<'a> {
    group: &'a Warpgroup<'a>,
    cross: Accumulator,
    /// The stage whose cross products were started last.
    slot: Var<u32>,
}

impl<'a> SplitProduct<'a> {
    fn start(group: &'a Warpgroup<'a>) -> Self {
        let split = SplitProduct { group, cross: group.accumulator(), slot: Var::new(0) };
        split.step(false);
        split
    }

    /// Starts the next stage's cross products, which either continue a segment or begin one.
    fn step(&self, continues: bool) {
        let (group, slot) = (self.group, self.group.stages.next_full());
        if !continues {
            mma_fence(&[&self.cross]);
        }
        for core in 0..STEP / CORE {
            let [a, b] = [0, 1]
                .map(|side| group.operand(slot, side, 1 - side as u32, core, group.pipeline.spec.plane_bytes(side)));
            self.cross.mma(a, b, continues || core > 0);
        }
        mma_commit();
        self.slot.set(slot);
    }

    /// The sums over the segment that has begun and has that many steps, in the accumulators' order.
    fn end(&self, steps: Val<u32>) -> Vec<Val<f32>> {
        let (group, high) = (self.group, self.group.accumulator());
        let sums = Vec::from_iter((0..group.pipeline.spec.shape.tile[1] / 2).map(|_| Var::new(0f32)));
        let add_high = |await_it: &dyn Fn()| {
            let slot = self.slot.get();
            mma_fence(&[&high]);
            group.start_high(&high, slot, constant(false));
            await_it();
            group.release(slot);
            sums.iter().zip(high.values()).for_each(|(sum, high)| sum.update(|sum| sum + high));
        };
        for_range(1, steps, |_| {
            add_high(&|| {
                self.step(true);
                mma_wait(1, &[&high]);
            })
        });
        add_high(&|| mma_wait(0, &[&high, &self.cross]));
        self.cross.values().into_iter().zip(sums).map(|(cross, sum)| cross.mul_add(1.0 / LOW_SCALE, sum)).collect()
    }
}

/// The row and column, among its warp's, of a lane's first accumulator.
pub(super) fn first_place(lane: Val<u32>) -> [Val<u32>; 2] {
    [lane / 4, lane % 4 * 2]
}

/// Stores a lane's part of one slice of its warp's accumulators.
pub(super) fn write_slice(sums: &[Val<f32>], number: usize, slice: Shared<f32>, lane: Val<u32>) {
    let ([row, column], count) = (first_place(lane), slices::COLUMNS as usize / 2);
    let pairs = slice.at(row * slices::PITCH + column);
    for (i, pair) in (0u32..).zip(sums[number * count..][..count].chunks(2)) {
        pairs.plus(i % 2 * 8 * slices::PITCH + i / 2 * 8).store_vector(pair, Access::Plain);
    }
}
