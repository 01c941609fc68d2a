//! What the two kernels that multiply packed operands share: their shapes, their launch, and their walk over the tiles.
//!
//! Each block stays on its multiprocessor and takes tile after tile, and each tile segment after segment.

use ulpine_kernel::Vendor;
use ulpine_kernel::prelude::*;

use super::super::product::Product;
use super::epilogue::{Epilogue, EpilogueSpec};
use super::grid::{TileGrid, TilePlace, tile_count};
use super::guard::{Guard, GuardBuffers};
use super::layout::{Encoding, GROUP, PackedLines, PackedParam};
use super::mapped::Reading;
use super::merge::Layers;

use super::portable::{self, Warps};
use crate::Result;
use crate::device::{Args, Grid, KernelSpec, Queue};

/// The shared memory of each of `resident` blocks on a multiprocessor.
pub(super) fn shared_room(target: &Target, resident: u32) -> u32 {
    // NVIDIA's driver keeps a kilobyte for each further block.
    let kept = if target.vendor == Vendor::Nvidia { 1024 * (resident - 1) } else { 0 };
    (target.shared_bytes - kept) / resident
}

/// A tile, and how it is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct TensorShape {
    /// Rows and columns, in multiples of 64.
    pub tile: [u32; 2],
    pub engine: Engine,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Engine {
    /// With its blocks on each multiprocessor. A second hides the ends of short tiles.
    /// `paired` blocks make a cluster, with one tile above the other, and each copies half of B for both.
    Hopper {
        resident: u32,
        paired: bool,
    },
    Portable(Warps),
}

impl TensorShape {
    /// The tiles in `layers` outputs of `m`×`n`.
    pub(super) fn tiles(&self, layers: usize, m: usize, n: usize) -> usize {
        layers * tile_count(self.tile, self.rows_walked(m), n)
    }

    /// The same tile of the Hopper pipeline, in pairs.
    pub(super) fn paired(self) -> TensorShape {
        TensorShape { engine: Engine::Hopper { resident: 1, paired: true }, ..self }
    }

    /// Rows that straddle sectors take the copy engine so long that it falls behind the tensor cores. A pair leaves each
    /// block only half of B to copy.
    pub(super) fn paired_if_faster(
        self,
        product: &Product,
        [a, b]: [Reading; 2],
        layers: Option<usize>,
        multiprocessors: u32,
    ) -> TensorShape {
        let can_pair =
            b.is_mapped() && !a.is_gathered() && self.tile.iter().all(|side| *side >= 2 * GROUP) && multiprocessors > 1;
        let straddles = a.straddles(&product.a) || b.straddles(&product.b.transposed());
        // An odd row of tiles gets an idle partner.
        let waves = |shape: TensorShape| {
            shape.tiles(product.batch * layers.unwrap_or(1), product.m, product.n).div_ceil(multiprocessors as usize)
        };
        if can_pair && straddles && waves(self.paired()) <= waves(self) * 9 / 8 { self.paired() } else { self }
    }

    /// The blocks in a cluster.
    pub(super) fn cluster(&self) -> u32 {
        1 + u32::from(matches!(self.engine, Engine::Hopper { paired: true, .. }))
    }

    /// With whole pairs of tiles, neighbours in the [walk](TileGrid) are one above the other.
    fn rows_walked(&self, m: usize) -> usize {
        m.next_multiple_of((self.tile[0] * self.cluster()) as usize)
    }

    /// Whether it reads operands where they lie, if they are aligned.
    pub(super) fn maps(&self, encoding: Encoding) -> bool {
        matches!(self.engine, Engine::Hopper { .. }) && matches!(encoding, Encoding::Native(_))
    }

    pub(super) fn resident(&self) -> u32 {
        let (Engine::Hopper { resident, .. } | Engine::Portable(Warps { resident, .. })) = self.engine;
        resident
    }

    /// The grid to launch for that many tiles.
    fn grid(&self, tiles: usize, multiprocessors: u32) -> Grid {
        let (wanted, room) = (tiles / self.cluster() as usize, multiprocessors * self.resident() / self.cluster());
        // More than fill the waves evenly would only compete for the cache.
        Grid::of_clusters(wanted.div_ceil(wanted.div_ceil(room as usize).max(1)), self.cluster())
    }

    /// Scratch memory for the blocks' totals of finished segments. It is enough for any fewer tiles too, which may have
    /// a larger [`grid`](Self::grid).
    pub(super) fn total_bytes(&self, tiles: usize, multiprocessors: u32) -> usize {
        let most_blocks = tiles.min((multiprocessors * self.resident()) as usize);
        most_blocks * (self.tile[0] * self.tile[1]) as usize * size_of::<f32>()
    }
}

/// Where the sums of a product's segments go.
pub(super) enum Segments<'a> {
    /// One block adds them in turn, keeping its total at this address.
    InTurn(u64),
    /// Each has a block and a layer of its own.
    Apart(&'a Layers),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct TensorKernel {
    pub encoding: Encoding,
    pub shape: TensorShape,
    pub readings: [Reading; 2],
    pub guarded: bool,
    pub epilogue: EpilogueSpec,
}

impl TensorKernel {
    /// The lines of a stage that come before a plane's. The order is A's low, A's high, B's high, B's low.
    ///
    /// One instruction can then take [low | high] of A against [high | low] of B. Both cross products meet in the same
    /// sum, whose bits do not depend on which operand is which, so A·Aᵀ is exactly symmetric.
    pub(super) fn lines_before(&self, side: usize, plane: u32) -> u32 {
        let (planes, [rows, columns]) = (self.encoding.planes(), self.shape.tile);
        if side == 0 { (planes - 1 - plane) * rows } else { planes * rows + plane * columns }
    }
}

impl KernelSpec for TensorKernel {
    fn build(&self, target: &'static Target) -> Result<Kernel, BuildError> {
        match self.shape.engine {
            Engine::Hopper { .. } => super::hopper::kernel(self, target),
            Engine::Portable(warps) => portable::kernel(self, warps, target),
        }
    }
}

/// One launch of a [`TensorKernel`].
pub(super) struct TensorCall<'a> {
    pub encoding: Encoding,
    pub shape: TensorShape,
    pub readings: [Reading; 2],
    /// Those that are not packed take no memory.
    pub operands: [PackedLines; 2],
    pub segment_steps: usize,
    pub segments: Segments<'a>,
    pub guard: Option<&'a GuardBuffers>,
}

impl TensorCall<'_> {
    /// # Safety
    /// The product's outputs and the call's buffers are valid on `queue`.
    pub(super) unsafe fn launch(&self, queue: &Queue, product: &Product) -> Result<()> {
        let TensorCall { encoding, shape, readings, operands, segment_steps, .. } = *self;
        let steps = operands[0].steps;
        let (written, guard, totals, steps_each) = match self.segments {
            Segments::InTurn(totals) => (*product, self.guard, totals, steps),
            Segments::Apart(layers) => (layers.as_output(product), None, 0, segment_steps),
        };
        let mut args = Args::new();
        for operand in &operands {
            operand.push(operand.blocks(), &mut args);
            args.value(operand.plane_bytes() as u64 / 2);
        }
        let tiles = TileGrid::push(
            shape.tile,
            &Product { m: shape.rows_walked(product.m), ..*product },
            written.batch,
            &mut args,
        );
        args.value(steps as u32).value(steps_each as u32).value(segment_steps as u32).pointer(totals);
        Epilogue::push(&written, &mut args);
        guard.iter().for_each(|guard| Guard::push(guard, &mut args));

        readings[0].push(&product.a, [product.batch, product.m, product.k], &mut args);
        readings[1].push(&product.b.transposed(), [product.batch, product.n, product.k], &mut args);

        let kernel =
            TensorKernel { encoding, shape, readings, guarded: guard.is_some(), epilogue: EpilogueSpec::of(&written) };
        // SAFETY: the caller's promise; the kernel clamps what it reads and checks what it writes.
        unsafe { queue.launch(&kernel, shape.grid(tiles, queue.info().multiprocessors), &args) }
    }
}

/// The tile that a block is working on.
pub(super) struct Work {
    pub layer: Val<u32>,
    pub batch: Val<u32>,
    /// Its first row and column.
    pub corner: [Val<u32>; 2],
    pub first_step: Val<u32>,
    pub end_step: Val<u32>,
    /// Whether the block has another after it.
    pub has_next: Val<bool>,
}

/// A [`TensorCall`] inside the kernel.
pub(super) struct Tiling {
    /// Each operand's high plane, and the elements from there to its low one.
    pub operands: [(PackedParam<Untyped>, Val<u64>); 2],
    grid: TileGrid,
    pub steps: Val<u32>,
    steps_each: Val<u32>,
    segment_steps: Val<u32>,
    pub totals: Global<f32>,
    pub epilogue: Epilogue,
    pub guard: Option<Guard>,
}

impl Tiling {
    pub(super) fn declare(spec: &TensorKernel) -> Tiling {
        let element = spec.encoding.element();
        Tiling {
            operands: ["a", "b"]
                .map(|name| (PackedParam::declare(pointer_param_of(name, element)), param("plane_len"))),
            grid: TileGrid::declare(spec.shape.tile),
            steps: param("steps"),
            steps_each: param("steps_each"),
            segment_steps: param("segment_steps"),
            totals: pointer_param("totals"),
            epilogue: Epilogue::declare(spec.epilogue),
            guard: spec.guarded.then(Guard::declare),
        }
    }

    pub(super) fn for_each_tile(&self, work: impl FnOnce(&Work)) {
        self.grid.for_each(|TilePlace { layer, batch, segment, corner }, has_next| {
            let first_step = segment * self.steps_each;
            let end_step = (first_step + self.steps_each).min(self.steps);
            work(&Work { layer, batch, corner, first_step, end_step, has_next });
        });
    }

    /// Calls `segment` with each one's first and end step, and with whether it is the tile's first, and its last.
    pub(super) fn for_each_segment(&self, tile: &Work, segment: impl FnOnce([Val<u32>; 2], [Val<bool>; 2])) {
        range(tile.first_step, tile.end_step).step_by(self.segment_steps).run(|first| {
            let end = (first + self.segment_steps).min(tile.end_step);
            segment([first, end], [first.eq(tile.first_step), end.eq(tile.end_step)]);
        });
    }

    /// The tile's group of lines of this number on one side. Past the edge it repeats the last, whose results are ignored.
    pub(super) fn group(&self, tile: &Work, side: usize, number: impl Operand<u32>) -> Val<u32> {
        (tile.corner[side] / GROUP + number).min(([self.epilogue.m, self.epilogue.n][side] - 1) / GROUP)
    }
}

#[cfg(test)]
mod tests {
    use super::super::super::product::Matrices;
    use super::super::shapes::TENSOR_SHAPES;
    use super::*;

    /// No result shows a pair, so this also holds the sizes at which the conformance suite expects one.
    #[test]
    fn blocks_pair_up_for_straddling_rows_unless_too_many_would_idle() {
        let simulated = crate::Device::open("sim:sm_90a").unwrap().queue().unwrap().info().multiprocessors;
        for ([m, n, k], multiprocessors, cluster) in [
            ([2152, 2200, 328], 132, 2),
            ([1096, 264, 136], simulated, 2),
            ([2152, 2200, 336], 132, 1),
            ([128, 1 << 20, 328], 132, 1),
            ([2152, 2200, 328], 1, 1),
        ] {
            let a = Matrices { address: 0, batch_stride: 0, row_stride: k as i64, column_stride: 1 };
            let (dtype, b, c, bias, tail) = (DType::F16, a.transposed(), a, None, None);
            let product = Product { dtype, batch: 1, m, n, k, a, b, c, bias, alpha: 1.0, beta: 0.0, tail };
            let shape = TENSOR_SHAPES[0].paired_if_faster(&product, [Reading::AlongK; 2], None, multiprocessors);
            assert_eq!(shape.cluster(), cluster, "{m}x{n}x{k} on {multiprocessors}");
        }
    }
}
