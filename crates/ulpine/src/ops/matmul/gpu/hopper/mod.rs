//! The Hopper pipeline: products of packed or mapped operands on warpgroup matrix instructions.
//!
//! One warpgroup loads a ring of stages. Each of the others multiplies 64 rows of the tile, and finishes them while the
//! next tile loads.
//!
//! Blocks work alone, unless operands are slow to copy. Otherwise pairs that share their loads of B are no faster.

mod load;
mod multiply;

use multiply::{SplitProduct, Warpgroup};
use ulpine_kernel::hopper::*;
use ulpine_kernel::prelude::*;

use super::layout::{BLOCK_BYTES, Encoding, GROUP};
use super::mapped::Source;
use super::slices::{self, SLICE_LEN, Totals, WarpSums};
use super::tiling::{TensorKernel, TensorShape, Tiling, Work, shared_room};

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
    fn new(slots: u32, fillers: u32, releases: u32) -> Ring {
        let ring = Ring { slots, full: Mbarrier::array("full", slots), empty: Mbarrier::array("empty", slots) };
        when(thread_index().lt(slots), || {
            ring.full.at(thread_index()).init(fillers);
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

    /// Waits for the next slot to be empty, and gives it with the barrier that will tell when it is full.
    fn next_to_fill(&self) -> (Val<u32>, Mbarrier) {
        let (slot, lap) = self.advance();
        self.ring.empty.at(slot).wait(lap ^ 1);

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
    sources: [Source; 2],
    /// With a guard, a ring of the tiles' [`Line`](super::guard::Line)s.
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

impl TensorShape {
    /// Three warpgroups get 168 registers each, too few for the wider tiles unless the loader gives its own up.
    pub(super) fn lends(&self, encoding: Encoding) -> bool {
        self.tile[0] > GROUP && encoding.products() * self.tile[1] >= 256
    }
}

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

    fn gathers(&self) -> bool {
        self.readings.iter().any(|reading| reading.is_gathered())
    }

    fn line_floats(&self) -> u32 {
        2 * (self.shape.tile[0] + self.shape.tile[1])
    }
}

pub(super) fn kernel(spec: &TensorKernel, target: &'static Target) -> Result<Kernel, BuildError> {
    let warpgroups = spec.warpgroups();
    build("matmul_hopper", target, Block::of((1 + warpgroups) * WARPGROUP).resident(spec.shape.resident()), || {
        let pipeline = Pipeline::declare(spec);
        if spec.shape.cluster() > 1 {
            sync_cluster()
        } else {
            sync_block()
        }

        let lends = spec.shape.lends(spec.encoding);
        // The shuffle tells the compiler that a warp's threads all take the same side.
        let warp = warp_index().shuffle(0);
        let load = || {
            lends.then(|| shrink_registers(56));
            when(constant(spec.gathers()) | thread_index().eq(0), || pipeline.load());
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
            ring: Ring::new(stages, 1 + u32::from(spec.gathers()) * WARPGROUP, warpgroups * spec.shape.cluster()),
            tiling: Tiling::declare(spec),
            sources: spec.readings.map(|reading| Source::declare(reading, element)),
            lines: spec
                .guarded
                .then(|| (Ring::new(2, 1, warpgroups * WARPGROUP), shared_array("lines", 2 * spec.line_floats()))),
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
