//! Float32 on Hopper's tensor cores with no packing pass, for products too thin to repay one.
//!
//! Scaling needs a line's maximum before its first value can be split. Bfloat16 has float32's range and needs none, so
//! here values are split in registers on their way to shared memory. Three parts hold all 24 bits, and six products give
//! `fp32`; two parts and three products give `tf32`. That is at least twice the arithmetic of packed operands, for a
//! third of the traffic to memory. Two warpgroups load and split alternate steps of K, and a third multiplies.
//!
//! In each step the small products come first, and the sum then joins the total by an ordinary add. The error is 38 units
//! of 2^-24·S for the four truncating instructions of `high·high`, 4 for all the other products, and 1 for each step.

use ulpine_kernel::hopper::*;
use ulpine_kernel::prelude::*;

use super::super::product::Product;
use super::epilogue::{Epilogue, EpilogueSpec};
use super::grid::{TileGrid, TilePlace, tile_count};
use super::guard::{Guard, GuardBuffers, Line};
use super::hopper::{first_place, write_slice};
use super::layout::{BLOCK_BYTES, CORE, CORE_BYTES, GROUP, STEP};
use super::merge::Layers;
use super::params::{Lines, Operands, extreme};
use super::slices::{COLUMNS, SLICE_LEN, TOUCHING, WarpSums};
use crate::Result;
use crate::device::{Args, Grid, KernelSpec, Queue};

/// Each has a stage of its own.
const LOADERS: u32 = 2;
const CORES: u32 = STEP / CORE;
/// Loaders are at most two tiles ahead of the one whose marks are being read.
const MARKED_TILES: u32 = 4;

/// From here up, a value might overflow a sum, and every output of its line is doubted.
const HUGE: f32 = (1u64 << 32) as f32;
/// 2^-50. Below it, a nonzero value's parts or products might underflow, by less than 2^-88 in a whole segment.
const TINY: f32 = f32::from_bits(77 << 23);
/// 2^-64: the least sum that hides such an error.
const FLOOR_OF_TINY: f32 = f32::from_bits(63 << 23);
/// A line's mark is its tile's turn, times four, plus one of these. Later turns are greater, so none needs clearing.
const HAS_TINY: u32 = 1;
const HAS_HUGE: u32 = 2;

/// The bfloat16 parts of each value, and the tile's rows and columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct DirectShape {
    pub parts: u32,
    pub tile: [u32; 2],
}

impl DirectShape {
    pub(super) fn products(&self) -> u32 {
        3 * (self.parts - 1)
    }

    pub(super) fn tiles(&self, layers: usize, m: usize, n: usize) -> usize {
        layers * tile_count(self.tile, m, n)
    }

    fn plane_bytes(&self, side: usize) -> u32 {
        self.tile[side] / GROUP * BLOCK_BYTES
    }

    /// A's parts lie smallest first and B's greatest first, so that one instruction takes [x | high]·[high | x].
    fn plane_offset(&self, side: usize, part: u32) -> u32 {
        match side {
            0 => (self.parts - 1 - part) * self.plane_bytes(0),
            _ => self.parts * self.plane_bytes(0) + part * self.plane_bytes(1),
        }
    }

    fn stage_bytes(&self) -> u32 {
        self.plane_offset(1, self.parts)
    }

    fn lines(&self) -> u32 {
        self.tile[0] + self.tile[1]
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Direct {
    pub shape: DirectShape,
    pub along_k: [bool; 2],
    /// Whether each segment's sums go to a layer, where a doubted one is NaN, and not through the guard.
    pub apart: bool,
    pub epilogue: EpilogueSpec,
}

impl Direct {
    /// Queues a product of one segment, or with `layers` each of its segments apart. It clears the count of doubts.
    ///
    /// # Safety
    /// The product's matrices, of float32, the layers and the guard's buffers are valid on `queue`.
    pub(super) unsafe fn launch(
        queue: &Queue,
        shape: DirectShape,
        product: &Product,
        segment_steps: usize,
        layers: Option<&Layers>,
        guard: &GuardBuffers,
    ) -> Result<()> {
        let written = layers.map_or(*product, |layers| layers.as_output(product));
        let mut args = Args::new();
        Operands::push(product, &mut args);
        let tiles = TileGrid::push(shape.tile, product, written.batch, &mut args);
        args.value(segment_steps as u32);
        Epilogue::push(&written, &mut args);
        Guard::push(guard, &mut args);
        let kernel = Direct {
            shape,
            along_k: Operands::run_along_k(product),
            apart: layers.is_some(),
            epilogue: EpilogueSpec::of(&written),
        };
        let blocks = tiles.min(queue.info().multiprocessors as usize);
        // SAFETY: the caller's promise; the kernel clamps what it reads and checks what it writes.
        unsafe {
            if !kernel.apart {
                queue.backend().fill(guard.doubts.count, 0, size_of::<u64>(), queue.stream())?;
            }
            queue.launch(&kernel, Grid::of(blocks), &args)
        }
    }
}

/// The kernel's parameters and shared memory.
struct Pipeline<'a> {
    spec: &'a Direct,
    operands: Operands,
    grid: TileGrid,
    segment_steps: Val<u32>,
    epilogue: Epilogue,
    guard: Guard,
    stages: Shared<Untyped>,
    full: Mbarrier,
    empty: Mbarrier,
    marks: Shared<u32>,
}

/// The tile that a block is working on.
struct Work {
    layer: Val<u32>,
    batch: Val<u32>,
    corner: [Val<u32>; 2],
    first_step: Val<u32>,
    steps: Val<u32>,
    /// The block's steps before this tile, which decide the loader and the barriers' phase of each of its own.
    earlier_steps: Val<u32>,
    /// The block's tiles so far, with this one.
    turn: Val<u32>,
}

impl KernelSpec for Direct {
    fn build(&self, target: &'static Target) -> Result<Kernel, BuildError> {
        build("matmul_direct", target, Block::of((1 + LOADERS) * WARPGROUP), || {
            let pipeline = Pipeline {
                spec: self,
                operands: Operands::declare(DType::F32),
                grid: TileGrid::declare(self.shape.tile),
                segment_steps: param("segment_steps"),
                epilogue: Epilogue::declare(self.epilogue),
                guard: Guard::declare_unscaled(),
                stages: shared_array_of("stages", DType::BF16, LOADERS * self.shape.stage_bytes() / 2),
                full: Mbarrier::array("full", LOADERS),
                empty: Mbarrier::array("empty", LOADERS),
                marks: shared_array("marks", MARKED_TILES * self.shape.lines()),
            };
            when(thread_index().lt(LOADERS), || {
                pipeline.full.at(thread_index()).init(WARPGROUP);
                pipeline.empty.at(thread_index()).init(1);
            });
            let marks = range(thread_index(), MARKED_TILES * self.shape.lines()).step_by((1 + LOADERS) * WARPGROUP);
            marks.run(|i| pipeline.marks.at(i).store(0));
            sync_block();
            release_next_kernel();
            await_previous_kernel();
            if self.apart {
                when((block_index() | thread_index()).eq(0), || pipeline.guard.clear_count());
            }
            // The shuffle tells the compiler that a warp's threads all take the same side.
            let warpgroup = (thread_index() / WARPGROUP).shuffle(0);
            if_else(warpgroup.eq(0), || pipeline.compute(), || pipeline.load(warpgroup - 1));
        })
    }
}

/// [`HAS_HUGE`], [`HAS_TINY`] or 0.
fn mark_of(value: Val<f32>) -> Val<u32> {
    select(value.abs().ge(HUGE), HAS_HUGE, select(value.abs().lt(TINY) & value.ne(0.0), HAS_TINY, 0))
}

/// Whether any of the values has a mark, in fewer instructions than finding them takes.
fn has_marked(values: &[Val<f32>]) -> Val<bool> {
    // Doubling drops the sign, and subtracting one makes zero the greatest.
    let ordered = |value: &Val<f32>| (value.reinterpret::<u32>() << 1) - 1;
    extreme(values.iter().map(ordered), Val::min).lt(ordered(&constant(TINY)))
        | extreme(values.iter().map(|value| value.abs()), Val::max).ge(HUGE)
}

impl Pipeline<'_> {
    fn for_each_tile(&self, work: impl FnOnce(&Work)) {
        let all_steps = self.operands.k.cast::<u32>().div_ceil(STEP);
        let (earlier_steps, turn) = (Var::new(0u32), Var::new(1u32));
        self.grid.for_each(|TilePlace { layer, batch, segment, corner }, _| {
            let first_step = segment * self.segment_steps;
            let steps = (all_steps - first_step).min(self.segment_steps);
            work(&Work {
                layer,
                batch,
                corner,
                first_step,
                steps,
                earlier_steps: earlier_steps.get(),
                turn: turn.get(),
            });
            earlier_steps.update(|earlier| earlier + steps);
            turn.update(|turn| turn + 1);
        });
    }

    fn stage(&self, loader: Val<u32>) -> Shared<Untyped> {
        self.stages.at(loader * (self.spec.shape.stage_bytes() / 2))
    }

    fn marks(&self, work: &Work, side: usize) -> Shared<u32> {
        self.marks.at(work.turn % MARKED_TILES * self.spec.shape.lines()).plus(side as u32 * self.spec.shape.tile[0])
    }

    /// Neighbours along K that a thread loads together: one vector, or across K the 8 that fill a row of a core.
    fn run(&self, side: usize) -> u32 {
        if self.spec.along_k[side] { 4 } else { CORE }
    }

    /// The line and the first k of each run that this thread loads. A warp reads whole sectors, and fills whole cores.
    fn runs(&self, side: usize) -> Vec<[Val<u32>; 2]> {
        let (lines, thread) = (self.spec.shape.tile[side], thread_index().opaque() % WARPGROUP);
        let place = |run: Val<u32>| match self.spec.along_k[side] {
            true => [run / 2 % CORE + run / WARPGROUP * CORE, run % 2 * 4 + run / (2 * CORE) % CORES * CORE],
            false => [run % lines, run / lines * CORE],
        };
        let others = (0..lines * STEP / self.run(side)).step_by(WARPGROUP as usize).map(constant).map(place);
        let ours = place(thread);
        others.map(|other| [ours[0] + other[0], ours[1] + other[1]]).collect()
    }

    fn load(&self, loader: Val<u32>) {
        self.for_each_tile(|work| {
            range((work.earlier_steps + loader) % LOADERS, work.steps).step_by(LOADERS).run(|step| {
                let sides = [(0, self.operands.a, self.epilogue.m), (1, self.operands.b, self.epilogue.n)];
                let first_k = ((work.first_step + step) * STEP).cast::<i64>();
                let values = sides.map(|(side, operand, lines)| {
                    let corner = operand.at(work.batch, work.corner[side], first_k).cast_pointer();
                    self.read(side, &operand, corner, lines - 1 - work.corner[side], (self.operands.k - first_k).cast())
                });
                self.empty.at(loader).wait(((work.earlier_steps + step) / LOADERS + 1) % 2);
                let runs = || {
                    let of_side = |side: usize| {
                        self.runs(side)
                            .into_iter()
                            .zip(values[side].chunks(self.run(side) as usize))
                            .map(move |run| (side, run))
                    };
                    of_side(0).chain(of_side(1))
                };
                when(has_marked(&values.concat()), || {
                    for (side, ([line, _], run)) in runs() {
                        let mark = run.iter().copied().map(mark_of).fold(constant(0), Val::max);
                        when(mark.ne(0), || _ = self.marks(work, side).at(line).atomic_max(work.turn * 4 + mark));
                    }
                });
                runs().for_each(|(side, (place, run))| self.split(side, place, run, self.stage(loader)));
                proxy_fence();
                self.full.at(loader).arrive();
            });
        });
    }

    /// This thread's values of one step. Past the `last` line it repeats that one, whose results are ignored.
    fn read(
        &self,
        side: usize,
        operand: &Lines,
        corner: Global<f32>,
        last: Val<u32>,
        k_left: Val<i32>,
    ) -> Vec<Val<f32>> {
        let values: Vec<_> = (0..self.spec.shape.tile[side] * STEP / WARPGROUP).map(|_| Var::unset()).collect();
        let read_by = |width: u32, k_stride: Val<i64>, is_whole: bool| {
            let line_stride = operand.line_stride().opaque();
            for ([line, first], values) in self.runs(side).into_iter().zip(values.chunks(self.run(side) as usize)) {
                let mut from = corner.at(line.min(last).cast::<i64>() * line_stride + first.cast::<i64>() * k_stride);
                for (k, values) in (0..).step_by(width as usize).zip(values.chunks(width as usize)) {
                    let exists = constant(is_whole) | (k_left - first.cast::<i32>()).gt(k);
                    let read = from.load_vector_if(width as usize, exists, 0.0, Access::ReadOnly);
                    values.iter().zip(read).for_each(|(value, read)| value.set(read));
                    from = from.at(k_stride * i64::from(width));
                }
            }
        };
        let (is_whole, k_stride) = (k_left.ge(STEP as i32), || operand.k_stride().opaque());
        let otherwise = || if_else(is_whole, || read_by(1, k_stride(), true), || read_by(1, k_stride(), false));
        match self.spec.along_k[side] {
            true => if_else(is_whole & operand.aligned, || read_by(4, constant(1), true), otherwise),
            false => otherwise(),
        }
        values.into_iter().map(Var::get).collect()
    }

    /// Writes the parts of a run of values to a stage.
    fn split(&self, side: usize, [line, k]: [Val<u32>; 2], run: &[Val<f32>], stage: Shared<Untyped>) {
        let to = stage
            .at((line / CORE * CORES + k / CORE) * (CORE * CORE) + line % CORE * CORE + k % CORE)
            .cast_pointer::<u8>();
        let mut rest = run.to_vec();
        for part in 0..self.spec.shape.parts {
            let words: Vec<_> = rest.chunks(2).map(|pair| pack_halves(DType::BF16, pair[0], pair[1])).collect();
            to.plus(self.spec.shape.plane_offset(side, part)).cast_pointer().store_vector(&words, Access::Plain);
            let taken = words.iter().flat_map(|word| [*word << 16, *word & 0xffff_0000]);
            rest.iter_mut().zip(taken).for_each(|(rest, taken)| *rest = *rest - taken.reinterpret::<f32>());
        }
    }

    fn compute(&self) {
        let [rows, columns] = self.spec.shape.tile;
        let slices = shared_array::<f32>("slices", 4 * SLICE_LEN);
        let lines = shared_array::<f32>("lines", 4 * 2 * self.spec.shape.lines());
        self.for_each_tile(|work| {
            let totals: Vec<Vec<_>> =
                (0..rows / GROUP).map(|_| (0..columns / 2).map(|_| Var::new(0f32)).collect()).collect();
            let accumulators: Vec<_> = totals.iter().map(|_| Accumulator::new(columns)).collect();
            let all: Vec<_> = accumulators.iter().collect();
            for_range(work.earlier_steps, work.earlier_steps + work.steps, |step| {
                self.full.at(step % LOADERS).wait(step / LOADERS % 2);
                mma_fence(&all);
                (0..)
                    .zip(&accumulators)
                    .for_each(|(group, sums)| self.multiply(sums, group, self.stage(step % LOADERS)));
                mma_commit();
                mma_wait(0, &all);
                when(thread_index().eq(0), || self.empty.at(step % LOADERS).arrive());
                let sums = accumulators.iter().flat_map(Accumulator::values);
                totals.iter().flatten().zip(sums).for_each(|(total, sum)| total.update(|total| total + sum));
            });

            let warp = thread_index().opaque() / 32;
            let lines = self.lines_of(work, lines.at(warp * (2 * self.spec.shape.lines())));
            for (group, totals) in (0..).zip(totals) {
                let (row, sums) = (warp * 16 + group * GROUP, totals.into_iter().map(Var::get).collect());
                self.finish(work, row, sums, [lines.at(row * 2), lines.plus(2 * rows)], slices.at(warp * SLICE_LEN));
            }
        });
    }

    /// Starts one step's products for a group of 64 rows, from the smallest to the greatest.
    fn multiply(&self, sums: &Accumulator, group: u32, stage: Shared<Untyped>) {
        let shape = self.spec.shape;
        let operand = |side: usize, part: u32, core: u32, k_stride: u32| MmaOperand {
            base: stage,
            offset: shape.plane_offset(side, part) + [group * BLOCK_BYTES, 0][side] + core * CORE_BYTES,
            layout: MmaLayout::Cores { row_stride: CORES * CORE_BYTES, k_stride },
        };
        let with_high = |part: u32| {
            let (a, b) = (part * shape.plane_bytes(0), part * shape.plane_bytes(1));
            (0..CORES).map(move |core| [operand(0, part, core, a), operand(1, 0, core, b)])
        };
        let with_itself =
            |part: u32| (0..CORES).step_by(2).map(move |core| [0, 1].map(|side| operand(side, part, core, CORE_BYTES)));
        let smallest = (shape.parts == 3).then(|| with_high(2).chain(with_itself(1)));
        for (i, [a, b]) in smallest.into_iter().flatten().chain(with_high(1)).chain(with_itself(0)).enumerate() {
            sums.mma(a, b, i > 0);
        }
    }

    /// Turns the tile's marks into this warp's own copy of its [`Line`]s, rows first.
    fn lines_of(&self, work: &Work, lines: Shared<f32>) -> Shared<f32> {
        sync_warp();
        for line in (0..self.spec.shape.lines()).step_by(32).map(|first| lane_index() + first) {
            let mark = self.marks(work, 0).at(line).load() - work.turn * 4;
            let floor = select(mark.eq(HAS_HUGE), f32::INFINITY, select(mark.eq(HAS_TINY), FLOOR_OF_TINY, 0.0));
            lines.at(line * 2).store_vector(&[constant(1.0), floor], Access::Plain);
        }
        sync_warp();
        lines
    }

    /// Finishes a warp's 16 rows, which start at `row` of the tile.
    fn finish(&self, work: &Work, row: Val<u32>, mut sums: Vec<Val<f32>>, lines: [Shared<f32>; 2], slice: Shared<f32>) {
        if self.spec.apart {
            let [own_row, own_column] = first_place(lane_index());
            for (i, sum) in (0u32..).zip(&mut sums) {
                let [row, column] = [
                    lines[0].at(own_row * 2).plus(i % 4 / 2 * 16),
                    lines[1].at(own_column * 2).plus(i / 4 * 16 + i % 2 * 2),
                ];
                let floor = Line::load(row, 1)[0].floor + Line::load(column, 1)[0].floor;
                *sum = select((sum.abs() - floor).ge(0.0), *sum, f32::NAN);
            }
        }
        let warp_sums = WarpSums {
            batch: work.layer,
            corner: [work.corner[0] + row, work.corner[1]],
            slices: [1, self.spec.shape.tile[1] / COLUMNS],
            spacing: TOUCHING,
            write: &|number, slice| write_slice(&sums, number, slice, lane_index().opaque()),
            slice,
            totals: None,
        };
        warp_sums.finish_in_loop(&self.epilogue, (!self.spec.apart).then_some((&self.guard, lines)));
    }
}
