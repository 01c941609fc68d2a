//! Float64 on matrix units, straight from the caller's memory.
//!
//! Their instructions are chains of fused multiply-adds in the order of K, so with segments of 256 this kernel has
//! the bits of `ieee`. Other lengths serve to fill the card, or to need no totals.

mod stager;

use stager::{PADDING, PAIR, Stager};
use ulpine_kernel::prelude::*;
use ulpine_kernel::tile::*;

use super::super::SEGMENT;
use super::super::product::{Extent, Matrices, Product};
use super::epilogue::{Epilogue, EpilogueSpec, Fragment};
use super::grid::{TileGrid, TilePlace, tile_count};
use super::merge::Layers;
use super::params::Operands;
use super::portable::Warps;
use super::ring::Ring;
use super::tiling::shared_room;
use crate::Result;
use crate::device::{Args, Grid, KernelSpec, Queue};

const SIDE: u32 = 16;
/// Values of K in one product of tiles.
const SLICE: u32 = 4;
/// A thread with more sums than this keeps its totals of finished segments in shared memory.
const TOTALS_IN_REGISTERS: u32 = 32;
const BYTES: u32 = size_of::<f64>() as u32;

type Sums = Tile<Accumulator, f64, SIDE, SIDE>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct DoublesShape {
    pub tile: [u32; 2],
    pub warps: Warps,
}

impl DoublesShape {
    /// Room for one side of a stage, in either orientation.
    fn staged_len(&self, side: usize) -> u32 {
        self.tile[side] * self.warps.depth + PADDING * self.tile[side].max(self.warps.depth)
    }

    pub(super) fn shares_totals(&self, target: &Target) -> bool {
        self.tile[0] * self.tile[1] > TOTALS_IN_REGISTERS * self.warps.count().min(8) * target.lanes
    }

    fn stages(&self, target: &Target, many_segments: bool) -> u32 {
        let totals = u32::from(many_segments && self.shares_totals(target)) * self.tile[0] * self.tile[1] * BYTES;
        let room = shared_room(target, self.warps.resident).saturating_sub(totals);
        Ring::stages_in(room, (self.staged_len(0) + self.staged_len(1)) * BYTES, target)
    }

    pub(super) fn suits(&self, target: &Target, many_segments: bool) -> bool {
        let copies_evenly = self.tile[0] * self.warps.depth >= PAIR * self.warps.count() * target.lanes;
        target.rates.matrix_f64 > target.rates.fma_f64 && copies_evenly && self.stages(target, many_segments) >= 2
    }

    /// Whether it is for products with few rows, and those with few columns are transposed to suit it.
    pub(super) fn is_thin(&self) -> bool {
        self.tile[0] < self.tile[1]
    }

    pub(super) fn tiles(&self, Extent { batch, m, n, .. }: Extent) -> usize {
        let (m, n) = if self.is_thin() { (m.min(n), m.max(n)) } else { (m, n) };
        batch * tile_count(self.tile, m, n)
    }

    /// Lengths to cut K into, which give each multiprocessor from one block to as many as it holds.
    pub(super) fn chains(&self, extent: Extent, multiprocessors: u32) -> Vec<usize> {
        const LEAST: usize = 64;
        let counts =
            (1..=self.warps.resident).map(|blocks| (blocks * multiprocessors) as usize / self.tiles(extent).max(1));
        let mut lengths =
            Vec::from_iter(counts.map(|count| extent.k.div_ceil(count.max(2)).next_multiple_of(32).max(LEAST)));
        lengths.dedup();
        lengths.retain(|len| *len < extent.k);
        lengths
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Doubles {
    pub shape: DoublesShape,
    pub along_k: [bool; 2],
    /// Whether each operand can be copied in pairs.
    pub paired: [bool; 2],
    /// Whether a block adds up several of `ieee`'s segments, and does not make one chain.
    pub many_segments: bool,
    /// Whether the product was transposed to suit a thin tile, and its epilogue is the original's.
    pub turned: bool,
    pub epilogue: EpilogueSpec,
}

impl Doubles {
    /// Queues `product` in segments of `chain` values, with `layers` each apart. Without, `chain` is 256 or all of K.
    ///
    /// # Safety
    /// The product's matrices and the layers are valid on `queue`.
    pub(super) unsafe fn launch(
        queue: &Queue,
        shape: DoublesShape,
        chain: usize,
        product: &Product,
        layers: Option<&Layers>,
    ) -> Result<()> {
        let written = layers.map_or(*product, |layers| layers.as_output(product));
        let (written, turned) = written.for_epilogue(shape.is_thin());
        let is_paired = |lines: Matrices, count: usize| {
            let (closer, len) = if lines.runs_along_rows() { (lines, product.k) } else { (lines.transposed(), count) };
            closer.has_aligned_rows(DType::F64, PAIR) && len.is_multiple_of(PAIR as usize)
        };
        let kernel = Doubles {
            shape,
            along_k: Operands::run_along_k(product),
            paired: [is_paired(product.a, product.m), is_paired(product.b.transposed(), product.n)],
            many_segments: layers.is_none() && product.k > chain,
            turned,
            epilogue: EpilogueSpec::of(&written),
        };
        let mut args = Args::new();
        Operands::push(product, &mut args);
        let tiles = TileGrid::push(shape.tile, product, written.batch, &mut args);
        args.value(if layers.is_some() { chain } else { product.k } as i64);
        Epilogue::push(&written, &mut args);
        // SAFETY: the caller's promise; the kernel checks every index against the sizes.
        unsafe { queue.launch(&kernel, Grid::of(tiles), &args) }
    }

    fn stages(&self) -> u32 {
        self.shape.stages(target(), self.many_segments)
    }

    fn threads(&self) -> u32 {
        self.shape.warps.count() * target().lanes
    }

    /// The first of this warp's rows and columns in the tile, and where its sums start from there.
    fn part(&self) -> ([Val<u32>; 2], [Vec<u32>; 2]) {
        let DoublesShape { tile, warps: Warps { grid, .. } } = self.shape;
        let each = [0, 1].map(|side| tile[side] / grid[side]);
        let corner = [warp_index() / grid[1] * each[0], warp_index() % grid[1] * each[1]];
        (corner, each.map(|lines| Vec::from_iter((0..lines).step_by(SIDE as usize))))
    }

    /// The warp's sums over `k` values, row by row.
    fn multiply(&self, stagers: &[Stager; 2], k: Val<i64>) -> Vec<Sums> {
        let (depth, (corner, [rows, columns])) = (self.shape.warps.depth, self.part());
        let sums = Vec::from_iter((0..rows.len() * columns.len()).map(|_| Sums::zeros()));
        // The inner loops count in 32 bits, through a segment or else a long stretch of the one chain.
        let (stretch, k_left) = (if self.many_segments { SEGMENT as i32 } else { 1 << 29 }, Var::new(k));
        let near = || k_left.get().min(2 * i64::from(stretch)).cast::<i32>();
        let pairs =
            Vec::from_iter(stagers.iter().flat_map(|stager| (0..stager.passes).map(move |pass| (stager, pass))));
        let fetch = |copies: &mut Copies, i: usize, slot, k_left| pairs[i].0.fetch(copies, pairs[i].1, slot, k_left);

        let ring = Ring::new(self.stages(), pairs.len());
        ring.fill(|copies, i, stage| fetch(copies, i, constant(stage), near() - (stage * depth) as i32));
        let totals = self.many_segments.then(|| Totals::new(self, &sums));
        let add = |Factors { a, b }: &Factors, after_row: &mut dyn FnMut()| {
            for (a, sums) in a.iter().zip(sums.chunks(b.len())) {
                sums.iter().zip(b).for_each(|(sums, b)| sums.multiply_add(a, b));
                after_row();
            }
        };
        repeat(|| {
            // A stage's last slice is multiplied after the next barrier, while the first of the next stage is read.
            let held = Factors {
                a: rows.iter().map(|_| Tile::zeros()).collect(),
                b: columns.iter().map(|_| Tile::zeros()).collect(),
            };
            let (units, k_here) = ((depth / SLICE) as usize * rows.len(), near());
            range(0, k_here.min(stretch)).step_by(depth as i32).run(|done| {
                let k_later = k_here - done - (ring.ahead() * depth) as i32;
                ring.turn(
                    units,
                    |copies, i, slot| fetch(copies, i, slot, k_later),
                    |slot, copy_some| {
                        for k in (0..depth).step_by(SLICE as usize) {
                            let [a, b] = [0, 1].map(|side| stagers[side].staged(slot, corner[side], k));
                            let b = columns.iter().map(|column| Tile::load(b.at(0, *column))).collect();
                            let next = Factors { a: rows.iter().map(|row| Tile::load(a.at(*row, 0))).collect(), b };
                            add(&held, copy_some);
                            next.pad(k_here - done - k as i32);
                            held.set(&next);
                        }
                    },
                );
            });
            add(&held, &mut || ());
            totals.iter().for_each(|totals| totals.take(&sums));
            k_left.update(|k_left| k_left - i64::from(stretch));
            break_if(k_left.get().le(0));
        });
        ring.drain();
        match totals {
            Some(totals) => totals.end(sums),
            None => sums,
        }
    }

    /// Passes the sums through shared memory, 16×16 at a time, so that neighbouring lanes store neighbouring columns.
    fn finish(&self, sums: &[Sums], spare: Shared<f64>, epilogue: &Epilogue, batch: Val<u32>, first: [Val<u32>; 2]) {
        let ((corner, [_, columns]), ours) = (self.part(), spare.at(warp_index() * (SIDE * SIDE)));
        let row_offsets = Vec::from_iter((0..SIDE).step_by((target().lanes / SIDE) as usize));
        let window = if self.turned { Window::column_major(ours, SIDE) } else { Window::row_major(ours, SIDE) };
        for_range(0, sums.len() as u32, |i| {
            sync_warp();
            (0..).zip(sums).for_each(|(number, sums)| when(i.eq(number), || sums.store(window)));
            sync_warp();
            let row = first[0] + corner[0] + i / columns.len() as u32 * SIDE;
            let column = first[1] + corner[1] + i % columns.len() as u32 * SIDE;
            let [row, column] = if self.turned { [column, row] } else { [row, column] };
            let (row, column) = (row + lane_index() / SIDE, column + lane_index() % SIDE);
            let sums =
                Vec::from_iter(row_offsets.iter().map(|row| ours.at(lane_index()).plus(row * SIDE).load().untyped()));
            let single = Fragment::single(batch, row, column, sums[0]);
            epilogue.store(&Fragment { row_offsets: row_offsets.clone(), sums, ..single }, &[]);
        });
    }
}

/// A warp's tiles of one slice.
struct Factors {
    a: Vec<Tile<A, f64, SIDE, SLICE>>,
    b: Vec<Tile<B, f64, SLICE, SIDE>>,
}

impl Factors {
    /// Makes B's zeros from `k_left` on negative. Adding their products then changes no sum, not even a zero's sign.
    fn pad(&self, k_left: Val<i32>) {
        let sign = |k: Val<u32>| select(k_left.gt(k.cast::<i32>()), 0, 1u64 << 63);
        self.b.iter().for_each(|b| b.apply_at(|value, k, _| (value.reinterpret::<u64>() | sign(k)).reinterpret()));
    }

    fn set(&self, other: &Factors) {
        self.a.iter().zip(&other.a).for_each(|(ours, theirs)| ours.combine(theirs, |_, value| value));
        self.b.iter().zip(&other.b).for_each(|(ours, theirs)| ours.combine(theirs, |_, value| value));
    }
}

/// A warp's totals of finished segments. They start at -0, so the first segment needs no case of its own.
enum Totals {
    Registers(Vec<Sums>),
    /// Each thread's lie this far apart, beside its neighbours'.
    Shared(Shared<f64>, u32),
}

impl Totals {
    fn new(kernel: &Doubles, sums: &[Sums]) -> Totals {
        let (len, threads) = (kernel.shape.tile[0] * kernel.shape.tile[1], kernel.threads());
        if !kernel.shape.shares_totals(target()) {
            return Totals::Registers(sums.iter().map(|_| Sums::filled(-0.0)).collect());
        }
        let totals = shared_array("totals", len);
        (0..len / threads).for_each(|i| totals.at(thread_index()).plus(i * threads).store(-0.0));
        Totals::Shared(totals, threads)
    }

    /// Replaces each sum with `change` of it and of its total's address.
    fn each(totals: Shared<f64>, stride: u32, sums: &[Sums], change: impl Fn(Val<f64>, Shared<f64>) -> Val<f64>) {
        let (ours, mut places) = (totals.at(thread_index().opaque()), (0u32..).step_by(stride as usize));
        sums.iter().for_each(|sums| sums.apply(|sum| change(sum, ours.plus(places.next().unwrap_or(0)))));
    }

    /// Adds a segment's sums, and clears them.
    fn take(&self, sums: &[Sums]) {
        match self {
            Totals::Registers(totals) => {
                totals.iter().zip(sums).for_each(|(all, sums)| all.combine(sums, |all, sum| all + sum))
            }
            Totals::Shared(totals, stride) => Self::each(*totals, *stride, sums, |sum, total| {
                total.store(total.load() + sum);
                sum
            }),
        }
        sums.iter().for_each(|sums| sums.apply(|_| constant(0.0)));
    }

    fn end(self, spare: Vec<Sums>) -> Vec<Sums> {
        match self {
            Totals::Registers(totals) => totals,
            Totals::Shared(totals, stride) => {
                Self::each(totals, stride, &spare, |_, total| total.load());
                spare
            }
        }
    }
}

impl KernelSpec for Doubles {
    fn build(&self, target: &'static Target) -> Result<Kernel, BuildError> {
        let DoublesShape { tile, warps } = self.shape;
        // Totals take as many registers again as the sums.
        let resident = if self.many_segments { warps.resident.div_ceil(2) } else { warps.resident };
        build("matmul_doubles", target, Block::of(warps.count() * target.lanes).resident(resident), || {
            let (operands, grid, k_each) =
                (Operands::declare(DType::F64), TileGrid::declare(tile), param::<i64>("k_each"));
            let epilogue = Epilogue::declare(self.epilogue);
            await_previous_kernel();
            release_next_kernel();
            let TilePlace { layer, batch, segment, corner: first } = grid.place(block_index());
            let first_k = segment.cast::<i64>() * k_each;
            let [m, n] = if self.turned { [epilogue.n, epilogue.m] } else { [epilogue.m, epilogue.n] };
            let stagers = [(0, operands.a, m), (1, operands.b, n)].map(|(side, operand, end)| {
                let corner = operand.at(batch, first[side], first_k);
                Stager::new(self, side, operand, corner.cast_pointer(), end - first[side])
            });
            let sums = self.multiply(&stagers, (operands.k - first_k).min(k_each));
            self.finish(&sums, stagers[1].stages, &epilogue, layer, first);
        })
    }
}
