//! A model of how long each plan takes. It ranks plans, and promises nothing.
//!
//! Times are in nanoseconds and rates are per nanosecond. The constants are a least-squares fit to an H100's times for
//! several plans of each product that `benchmarks/sweep.py` draws, so each also absorbs what the model leaves out.
//! Changing one can change the order that a shape is summed in below `invariant`.

use super::super::SEGMENT;
use super::super::product::Extent;
use super::direct::DirectShape;
use super::doubles::DoublesShape;
use super::fma::FmaShape;
use super::grid::tile_count;
use super::layout::{Encoding, GROUP, STEP};
use super::merge::{Layers, Merge};
use super::patches::SIDE;
use super::plan::Plan;
use super::request::Request;
use super::tiling::{Engine, TensorShape};
use super::vectors::Spread;
use crate::device::Queue;
use crate::{DType, Target};

/// Bytes to and from device memory, from a cold start.
const MEMORY_RATE: f64 = 1800.0;
/// A narrow tile on Hopper's tensor cores is as slow as one with this many more columns.
const WIDENING: f64 = 7.0;

pub(super) struct Machine {
    target: &'static Target,
    multiprocessors: f64,
}

fn tiles(size: usize, tile: u32) -> f64 {
    size.div_ceil(tile as usize) as f64
}

/// The time of two things that overlap, though never perfectly.
///
/// Only correctly rounded operations are used, so that every host makes the same choice.
fn overlapped(first: f64, second: f64) -> f64 {
    let (first, second) = (first * first, second * second);
    (first * first + second * second).sqrt().sqrt()
}

/// How many times as long as in float32 the FMA units take.
fn slowness(request: &Request) -> f64 {
    if request.dtype == DType::F64 { 2.0 } else { 1.0 }
}

/// The time to move each operand once, at `operand_bytes` a value, and each output.
fn streaming(request: &Request, operand_bytes: f64) -> f64 {
    let Request { dtype, extent, .. } = request;
    (extent.lines().iter().sum::<f64>() * extent.k as f64 * operand_bytes
        + extent.outputs() as f64 * dtype.size() as f64)
        / MEMORY_RATE
}

impl Machine {
    pub(super) fn new(target: &'static Target, multiprocessors: u32) -> Machine {
        Machine { target, multiprocessors: multiprocessors.into() }
    }

    pub(super) fn of(queue: &Queue) -> Machine {
        Machine::new(queue.target(), queue.info().multiprocessors)
    }

    pub(super) fn nanoseconds(&self, plan: &Plan, request: &Request) -> u64 {
        const MERGE_START: f64 = 1500.0;
        const MERGE_RATE: f64 = 2400.0;
        /// By a thread to each output, and by a warp.
        const EACH_LAYER: [f64; 2] = [18.0, 5.5];
        let layers = plan.layers(request.extent.k);
        let merge = layers.map_or(0.0, |count| {
            let bytes = Layers::bytes(count * plan.sums(), request.dtype, request.extent.outputs());
            let by_warps = !matches!(plan, Plan::Tensor { .. } | Plan::Direct { .. })
                && Merge::takes_warps(count, request.extent.outputs());
            MERGE_START + bytes as f64 / MERGE_RATE + count as f64 * EACH_LAYER[usize::from(by_warps)]
        });
        let layers = layers.unwrap_or(1) as f64;
        let product = match *plan {
            Plan::Chains { .. } => self.chains(request, layers),
            Plan::Doubles { shape, chain, .. } => self.doubles(shape, request, layers, chain),
            Plan::Vectors { strands } => self.vectors(strands, request),
            Plan::Direct { shape, .. } => self.direct(shape, request, layers),
            Plan::Patches => self.patches(request),
            Plan::Dots => self.dots(request),
            Plan::Fma { shape, .. } => self.fma(shape, request, layers),
            Plan::Tensor { encoding, shape, .. } if shape.maps(encoding) => {
                let [packed, gathered] =
                    self.mapped(shape, request, layers, [0, 1].map(|side| !request.looks_aligned(side)));
                packed.min(gathered)
            }
            Plan::Tensor { encoding, shape, .. } => self.tensor(encoding, shape, request, layers),
        };
        (product + merge) as u64
    }

    /// Both operands come through the first-level cache for every multiply-add.
    fn chains(&self, request: &Request, layers: f64) -> f64 {
        const EACH_TERM: f64 = 0.17;
        const WAIT: f64 = 590.0;
        let threads = request.extent.outputs() as f64 * layers / self.multiprocessors;
        let length = request.extent.k as f64 / layers;
        let waits = (threads / 512.0).ceil() * ((length / 32.0).floor() + (length % 32.0 / 4.0).ceil()) * WAIT;
        overlapped(
            overlapped(threads * (length + 8.0) * EACH_TERM, waits) * slowness(request).sqrt(),
            streaming(request, request.dtype.size() as f64),
        )
    }

    fn patches(&self, request: &Request) -> f64 {
        /// For a thread and one k: the arithmetic, and each cache line that its warp touches.
        const EACH_TERM: f64 = 0.14;
        const EACH_LINE: f64 = 0.016;
        /// To store a patch in vectors, and one by one.
        const EACH_PATCH: [f64; 2] = [1.6, 3.1];
        const WAIT: f64 = 87.0;
        const STREAMING: f64 = 1.1;
        let (Extent { batch, m, n, k }, size) = (request.extent, request.dtype.size() as f64);
        let (down, across) = (tiles(m, SIDE), tiles(n, SIDE));
        let (threads, matrices) =
            (batch as f64 * down * across / self.multiprocessors, (32.0 / (down * across)).max(1.0));
        let in_warp = [(32.0 / across).max(1.0), (across * matrices).min(32.0)];
        let lines = [0, 1].map(|side| match request.strided[side] {
            true => matrices + in_warp[side] * size / 32.0,
            false => in_warp[side] * (k as f64 * size / 32.0).min(1.0),
        });
        let each = k as f64 * (EACH_TERM + (lines[0] + lines[1]) * EACH_LINE) + EACH_PATCH[usize::from(n % 4 > 0)];
        let busy = overlapped(threads.max(128.0) * each, (threads / 640.0).ceil() * k as f64 * WAIT)
            * slowness(request).sqrt();
        overlapped(busy, STREAMING * streaming(request, size))
    }

    fn dots(&self, request: &Request) -> f64 {
        const START: f64 = 220.0;
        const EACH_OUTPUT: f64 = 5.1;
        const WAIT: f64 = 650.0;
        const SCATTERED_WAIT: f64 = 370.0;
        /// To read a segment of one operand: in vectors, one by one along K, and with a cache line for each value.
        const READS: [f64; 3] = [24.0, 30.0, 100.0];
        let k = request.extent.k;
        let (warps, segments) = (request.extent.outputs() as f64 / self.multiprocessors, tiles(k, SEGMENT as u32));
        let along_k = usize::from(k < 4 * SEGMENT || !k.is_multiple_of(4));
        let reads: f64 = request.strided.iter().map(|strided| READS[if *strided { 2 } else { along_k }]).sum();
        let scattered = request.strided.iter().filter(|strided| **strided).count() as f64;
        let waits = (warps / 16.0).ceil() * (segments / 4.0).ceil() * (WAIT + scattered * SCATTERED_WAIT);
        START + overlapped(overlapped(warps * (segments * reads + EACH_OUTPUT), waits), streaming(request, 4.0))
    }

    pub(super) fn fma(&self, shape: FmaShape, request: &Request, layers: f64) -> f64 {
        const START: f64 = 280.0;
        const WAIT: f64 = 300.0;
        /// Instruction slots on one multiprocessor, and the slots that a thread spends on things other than an FMA.
        const RATE: f64 = 420.0;
        const REFINING: f64 = 2.1;
        const EACH_STAGED: f64 = 23.0;
        const EACH_STEP: f64 = 19.0;
        const EACH_OUTPUT: f64 = 35.0;
        /// The share of a block's work that the others cannot hide, as it starts and ends.
        const EXPOSED: f64 = 0.46;
        let Extent { batch, m, n, k } = request.extent;
        let (m, n) = if shape.transposes(m, n) { (n, m) } else { (m, n) };
        let FmaShape { tile, each, depth, resident, refined } = shape;
        let blocks = (batch as f64 * layers * tile_count(tile, m, n) as f64 / self.multiprocessors).ceil();
        let (rounds, steps) =
            ((blocks / f64::from(resident)).ceil(), tiles(if layers > 1.0 { SEGMENT } else { k }, depth));

        let (threads, sums) = (f64::from(shape.threads()), f64::from(each[0] * each[1]));
        let per_k = sums * (1.0 + f64::from(refined) * REFINING) + f64::from(tile[0] + tile[1]) / threads * EACH_STAGED;
        let slots = steps * (f64::from(depth) * per_k + EACH_STEP) + sums * EACH_OUTPUT;
        let work = threads * slots * slowness(request) / RATE;
        let busy = work * (blocks + rounds * EXPOSED) + rounds * (steps + 1.0) * WAIT;
        START + overlapped(busy, streaming(request, request.dtype.size() as f64))
    }

    /// How many times as fast as the FMA units the target's matrix units are, for f16 and for f64.
    fn gains(&self) -> [f64; 2] {
        let rates = self.target.rates;
        [(rates.matrix_f16, rates.fma_f32), (rates.matrix_f64, rates.fma_f64)]
            .map(|(matrix, fma)| f64::from(matrix) / f64::from(fma))
    }

    fn doubles(&self, shape: DoublesShape, request: &Request, layers: f64, chain: usize) -> f64 {
        const RATE_WITHOUT_GAIN: f64 = 120.0;
        const EACH_STAGED: f64 = 0.12;
        /// The shares that it costs to add up segments, and to run one small block alone on a multiprocessor.
        const TOTALS: f64 = 0.03;
        const ALONE: f64 = 0.44;
        /// The blocks of a last round are not dealt evenly, but fill the multiprocessors that are free first.
        const CROWDING: f64 = 0.2;
        const WAIT: f64 = 230.0;
        const EACH_STEP: f64 = 58.0;
        const EACH_ROUND: f64 = 200.0;
        const EACH_OUTPUT: f64 = 0.2;
        const STREAMING: f64 = 0.8;
        let DoublesShape { tile: [rows, columns], warps } = shape;
        let (k, outputs, depth) = (request.extent.k, f64::from(rows * columns), f64::from(warps.depth));
        let blocks = (shape.tiles(request.extent) as f64 * layers / self.multiprocessors).ceil();
        let rounds = (blocks / f64::from(warps.resident)).ceil();
        let blocks = blocks + f64::from(rounds > 1.0) * (rounds * f64::from(warps.resident) - blocks) * CROWDING;
        let (steps, has_totals) =
            (tiles(if layers > 1.0 { chain } else { k }, warps.depth), layers == 1.0 && chain < k);
        let losses = f64::from(has_totals) * TOTALS + f64::from(blocks == 1.0 && warps.resident > 1) * ALONE;
        let multiply = outputs * depth / (RATE_WITHOUT_GAIN * self.gains()[1]) * (1.0 + losses);
        let step = overlapped(multiply, f64::from(rows + columns) * depth * EACH_STAGED);
        let busy = overlapped(blocks * (steps * step + outputs * EACH_OUTPUT), rounds * steps * WAIT);
        overlapped(busy + rounds * (EACH_ROUND + steps * EACH_STEP), STREAMING * streaming(request, 8.0))
    }

    fn vectors(&self, strands: u32, request: &Request) -> f64 {
        const START: f64 = 690.0;
        const EACH_FURTHER_LAUNCH: f64 = 1900.0;
        /// On one multiprocessor: each byte of each output's line, each value of it that is read alone, and each block.
        const EACH_BYTE: f64 = 0.014;
        const EACH_NARROW: f64 = 0.063;
        const EACH_BLOCK: f64 = 490.0;
        /// Each cache line that a warp's read meets, where threads read across K or along a strided vector.
        const EACH_LINE: f64 = 0.32;
        const STREAMING: f64 = 0.81;
        /// What each further row costs when the matrix does not stay in the cache.
        const EACH_PASS: f64 = 0.3;
        let (Extent { m, n, k, .. }, size) = (request.extent, request.dtype.size() as f64);
        let (side, extent) = (request.matrix_side(), Extent { m: m.min(n), n: m.max(n), ..request.extent });
        let (aligned, gathers) = ([1 - side, side].map(|side| request.looks_aligned(side)), request.gathers_vectors());
        let spread = Spread::new(request.dtype, extent, strands, !request.strided[side], aligned);
        let (values, blocks) = (extent.outputs() as f64 * k as f64, spread.blocks(request.dtype, extent) as f64);
        let lines = match spread.neighbours(request.dtype) {
            Some(neighbours) => EACH_LINE / f64::from(neighbours),
            None => f64::from(request.strided[1 - side] && !gathers) * EACH_LINE,
        };
        let each = size * EACH_BYTE + f64::from(!spread.is_wide()) * EACH_NARROW + lines;
        let work = values * each + blocks * EACH_BLOCK;
        let passes = 1.0 + (extent.m as f64 - 1.0) * EACH_PASS * f64::from(extent.n as f64 * k as f64 * size > 8e6);
        START
            + (f64::from(gathers) + f64::from(spread.layers().is_some())) * EACH_FURTHER_LAUNCH
            + overlapped(work / blocks.min(self.multiprocessors), STREAMING * passes * streaming(request, size))
    }

    /// Whether 16-bit operands that are `unmapped` are better gathered than packed.
    pub(super) fn gathers(
        &self,
        shape: TensorShape,
        request: &Request,
        layers: Option<usize>,
        unmapped: [bool; 2],
    ) -> bool {
        let [packed, gathered] = self.mapped(shape, request, layers.unwrap_or(1) as f64, unmapped);
        gathered < packed
    }

    /// The Hopper pipeline on 16-bit operands, with those that are `unmapped` packed, and with them gathered.
    fn mapped(&self, shape: TensorShape, request: &Request, layers: f64, unmapped: [bool; 2]) -> [f64; 2] {
        const START: f64 = 340.0;
        const PACK_START: f64 = 930.0;
        const PACK_RATE: f64 = 780.0;
        const RATE: f64 = 3800.0;
        const EACH_LINE: f64 = 1.6;
        const EACH_STEP: f64 = 92.0;
        const EACH_TILE: f64 = 400.0;
        const EACH_OUTPUT: f64 = 0.051;
        /// More for each column of a tile at an edge.
        const EACH_AT_EDGE: f64 = 2.2;
        /// To gather a step: the wait for memory, and each line.
        const GATHER_WAIT: f64 = 590.0;
        const EACH_GATHERED: f64 = 3.8;
        let (Extent { batch, m, n, k }, [rows, columns]) = (request.extent, shape.tile.map(f64::from));
        let packed = [(0, m), (1, n)].map(|(side, lines)| f64::from(unmapped[side]) * tiles(lines, GROUP));
        let packed = (packed[0] + packed[1]) * f64::from(GROUP * STEP) * batch as f64 * tiles(k, STEP);
        let multiply = rows * (columns + WIDENING) * f64::from(STEP) / RATE;
        let step = overlapped(overlapped(multiply, (rows + columns) * EACH_LINE), EACH_STEP);
        let whole = (m as f64 / rows).floor() * (n as f64 / columns).floor() / shape.tiles(1, m, n) as f64;
        let finish = columns.min(n as f64) * (rows.min(m as f64) * EACH_OUTPUT + (1.0 - whole) * EACH_AT_EDGE);
        let waves = (shape.tiles(batch, m, n) as f64 * layers / self.multiprocessors).ceil();
        let (steps, rounds) = ((tiles(k, STEP) / layers).ceil(), (waves / f64::from(shape.resident())).ceil());
        let busy = waves * (steps * step + finish) + rounds * EACH_TILE;
        let product = START + overlapped(busy, streaming(request, 2.0));
        let gathered = f64::from(unmapped[0]) * rows + f64::from(unmapped[1]) * columns;
        let gathering = steps * (rounds * GATHER_WAIT + waves * gathered * EACH_GATHERED) + EACH_TILE + finish;
        let can_gather = !shape.lends(Encoding::Native(request.dtype));
        [
            f64::from(packed > 0.0) * PACK_START + packed / PACK_RATE + product,
            if can_gather { overlapped(product, gathering) } else { f64::INFINITY },
        ]
    }

    fn tensor(&self, encoding: Encoding, shape: TensorShape, request: &Request, layers: f64) -> f64 {
        const START: f64 = 6300.0;
        const PACK_RATE: f64 = 3400.0;
        /// Multiply-adds on one multiprocessor.
        const RATE: f64 = 3700.0;
        /// The portable kernel's rate, and what it loses to warps with few sums and to the barrier of each stage.
        const RATE_WITHOUT_GAIN: f64 = 265.0;
        const EACH_WARP: f64 = 200.0;
        const EACH_STAGE: f64 = 4.0;
        /// Bytes from the device-wide cache, to all multiprocessors; and from device memory for what does not fit it.
        const CACHE_RATE: f64 = 16000.0;
        const CACHE_BYTES: f64 = 13000000.0;
        const MISSING_RATE: f64 = 21000.0;
        const EACH_TILE: f64 = 320.0;
        const EACH_OUTPUT: f64 = 0.14;
        let Extent { batch, m, n, k } = request.extent;
        let [rows, columns] = shape.tile.map(f64::from);
        let packed_bytes = f64::from(2 * encoding.planes());
        let [a, b] = [m, n].map(|lines| batch as f64 * tiles(lines, GROUP) * f64::from(GROUP) * k as f64);
        // Lines too long for a cluster's registers are read twice, in some layouts from memory.
        let read_bytes = request.dtype.size() as f64 * if k > 16384 { 1.5 } else { 1.0 };
        let pack = (if request.b_is_packed { a } else { a + b }) * (read_bytes + packed_bytes) / PACK_RATE;

        let blocks = shape.tiles(batch, m, n) as f64 * layers;
        let products = f64::from(STEP * encoding.products());
        let multiply = match shape.engine {
            Engine::Hopper { .. } => rows * (columns + WIDENING) * products / RATE,
            Engine::Portable(warps) => {
                let sums = (rows * columns + EACH_WARP * f64::from(warps.count()))
                    * (1.0 + EACH_STAGE / f64::from(warps.depth));
                sums * products / (RATE_WITHOUT_GAIN * self.gains()[0])
            }
        };
        let missing = (1.0 - CACHE_BYTES / ((a + b) * packed_bytes)).max(0.0);
        let fetched = (rows + columns) * f64::from(STEP) * packed_bytes * blocks.min(self.multiprocessors);
        let load = fetched * (1.0 / CACHE_RATE + missing / MISSING_RATE);
        let step = overlapped(multiply, load);
        // With few rows, few warps share the finishing of a wide tile.
        let finish = rows * columns * EACH_OUTPUT * if rows < 128.0 && columns > rows { 1.3 } else { 1.0 };
        let each = (tiles(k, STEP) / layers).ceil() * step + EACH_TILE + finish;
        let product = overlapped((blocks / self.multiprocessors).ceil() * each, streaming(request, packed_bytes));
        START + pack + product
    }

    fn direct(&self, shape: DirectShape, request: &Request, layers: f64) -> f64 {
        /// With one segment, a separate fill clears the count of doubts.
        const START: [f64; 2] = [3900.0, 3700.0];
        /// The loaders set the pace: to load one value, and to make each of its parts.
        const EACH_VALUE: f64 = 0.053;
        const EACH_PART: f64 = 0.039;
        const EACH_TILE: f64 = 100.0;
        const EACH_OUTPUT: f64 = 0.25;
        const STREAMING: f64 = 1.0;
        let (Extent { batch, m, n, k }, [rows, columns]) = (request.extent, shape.tile.map(f64::from));
        let step = (rows + columns) * f64::from(STEP) * (EACH_VALUE + f64::from(shape.parts) * EACH_PART);
        let each = (tiles(k, STEP) / layers).ceil() * step + EACH_TILE + rows * columns * EACH_OUTPUT;
        let waves = (shape.tiles(batch, m, n) as f64 * layers / self.multiprocessors).ceil();
        START[usize::from(layers > 1.0)] + overlapped(waves * each, STREAMING * streaming(request, 4.0))
    }

    /// How many doubted outputs can be redone one by one in `nanoseconds`, when `strided` operands do not run along K.
    pub(super) fn scattered_outputs(&self, nanoseconds: f64, k: usize, strided: usize) -> f64 {
        // A multiprocessor's first-level cache serves about one line a cycle: four values along K, or one across it.
        const CYCLES: f64 = 1.7;
        nanoseconds * CYCLES * self.multiprocessors / (k as f64 * (0.5 + 0.75 * strided as f64))
    }
}
