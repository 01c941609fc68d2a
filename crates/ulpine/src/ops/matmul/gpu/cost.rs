//! A model of how long each plan takes. It ranks plans, and promises nothing.
//!
//! Times are in nanoseconds and rates are per nanosecond. The constants are a least-squares fit to an H100's times from
//! `ulpine bench matmul --all-kernels --determinism off`, so each also absorbs what the model leaves out. Changing one
//! can change the order that a shape is summed in below `invariant`.

use super::super::SEGMENT;
use super::super::product::Extent;
use super::direct::DirectShape;
use super::doubles::DoublesShape;
use super::fma_tile::FmaShape;
use super::layout::{Encoding, GROUP, STEP};
use super::merge::{Layers, Merge};
use super::plan::{Plan, Request};
use super::tiling::{Engine, TensorShape};
use crate::Target;
use crate::device::Queue;

/// Bytes to and from device memory, from a cold start.
const MEMORY_RATE: f64 = 1800.0;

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
        const MERGE_START: f64 = 2300.0;
        const MERGE_RATE: f64 = 2400.0;
        /// By a thread to each output, and by a warp.
        const EACH_LAYER: [f64; 2] = [18.0, 4.0];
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
            Plan::Doubles(shape) => self.doubles(shape, request),
            Plan::Direct { shape, .. } => self.direct(shape, request, layers),
            Plan::Dots => self.dots(request),
            Plan::Fma { shape, .. } => self.fma(shape, request, layers),
            Plan::Tensor { encoding, shape, .. } => self.tensor(encoding, shape, request, layers),
        };
        (product + merge) as u64
    }

    /// Both operands come through the first-level cache for every multiply-add.
    fn chains(&self, request: &Request, layers: f64) -> f64 {
        const EACH_TERM: f64 = 0.17;
        const WAIT: f64 = 500.0;
        let threads = request.extent.outputs() as f64 * layers / self.multiprocessors;
        let length = request.extent.k as f64 / layers;
        let waits = (threads / 512.0).ceil() * ((length / 32.0).floor() + (length % 32.0 / 4.0).ceil()) * WAIT;
        overlapped(
            overlapped(threads * (length + 8.0) * EACH_TERM, waits),
            streaming(request, request.dtype.size() as f64),
        )
    }

    fn dots(&self, request: &Request) -> f64 {
        const START: f64 = 330.0;
        const EACH_OUTPUT: f64 = 5.1;
        const WAIT: f64 = 450.0;
        /// To read a segment of one operand: in vectors, one by one along K, and with a cache line for each value.
        const READS: [f64; 3] = [25.0, 29.0, 150.0];
        let k = request.extent.k;
        let (warps, segments) = (request.extent.outputs() as f64 / self.multiprocessors, tiles(k, SEGMENT as u32));
        let along_k = usize::from(k < 4 * SEGMENT || !k.is_multiple_of(4));
        let reads: f64 = request.strided.iter().map(|strided| READS[if *strided { 2 } else { along_k }]).sum();
        let waits = (warps / 16.0).ceil() * (segments / 4.0).ceil() * WAIT;
        START + overlapped(overlapped(warps * (segments * reads + EACH_OUTPUT), waits), streaming(request, 4.0))
    }

    pub(super) fn fma(&self, shape: FmaShape, request: &Request, layers: f64) -> f64 {
        const START: f64 = 280.0;
        const WAIT: f64 = 270.0;
        /// Instruction slots on one multiprocessor, and the slots that a thread spends on things other than an FMA.
        const RATE: f64 = 350.0;
        const REFINING: f64 = 1.6;
        const EACH_STAGED: f64 = 23.0;
        const EACH_STEP: f64 = 19.0;
        const EACH_OUTPUT: f64 = 53.0;
        /// The share of a block's work that the others cannot hide, as it starts and ends.
        const EXPOSED: f64 = 0.27;
        let Extent { batch, m, n, k } = request.extent;
        let (m, n) = if shape.is_thin() { (m.min(n), m.max(n)) } else { (m, n) };
        let FmaShape { tile, each, depth, resident, refined } = shape;
        let blocks = (batch as f64 * layers * tiles(m, tile[0]) * tiles(n, tile[1]) / self.multiprocessors).ceil();
        let (rounds, steps) =
            ((blocks / f64::from(resident)).ceil(), tiles(if layers > 1.0 { SEGMENT } else { k }, depth));

        let (threads, sums) = (f64::from(shape.threads()), f64::from(each[0] * each[1]));
        let per_k = sums * (1.0 + f64::from(refined) * REFINING) + f64::from(tile[0] + tile[1]) / threads * EACH_STAGED;
        let slots = steps * (f64::from(depth) * per_k + EACH_STEP) + sums * EACH_OUTPUT;
        let work = threads * slots * (request.dtype.size().max(4) / 4) as f64 / RATE;
        let busy = work * (blocks + rounds * EXPOSED) + rounds * (steps + 1.0) * WAIT;
        START + overlapped(busy, streaming(request, request.dtype.size() as f64))
    }

    /// How many times as fast as the FMA units the target's matrix units are, for f16 and for f64.
    fn gains(&self) -> [f64; 2] {
        let rates = self.target.rates;
        [(rates.matrix_f16, rates.fma_f32), (rates.matrix_f64, rates.fma_f64)]
            .map(|(matrix, fma)| f64::from(matrix) / f64::from(fma))
    }

    fn doubles(&self, DoublesShape { tile, warps }: DoublesShape, request: &Request) -> f64 {
        const RATE_WITHOUT_GAIN: f64 = 120.0;
        const WAIT: f64 = 600.0;
        const EACH_OUTPUT: f64 = 0.3;
        let (Extent { batch, m, n, k }, outputs) = (request.extent, f64::from(tile[0] * tile[1]));
        let blocks = (batch as f64 * tiles(m, tile[0]) * tiles(n, tile[1]) / self.multiprocessors).ceil();
        let step = overlapped(outputs * f64::from(warps.depth) / (RATE_WITHOUT_GAIN * self.gains()[1]), WAIT);
        overlapped(blocks * ((tiles(k, warps.depth) + 1.0) * step + outputs * EACH_OUTPUT), streaming(request, 8.0))
    }

    fn tensor(&self, encoding: Encoding, shape: TensorShape, request: &Request, layers: f64) -> f64 {
        const START: f64 = 5600.0;
        const START_UNPACKED: f64 = 1500.0;
        const PACK_RATE: f64 = 2800.0;
        /// Multiply-adds on one multiprocessor. A narrow tile is as slow as one with `WIDENING` more columns.
        const RATE: f64 = 3700.0;
        const WIDENING: f64 = 7.0;
        /// The portable kernel's rate, and what it loses to warps with few sums and to the barrier of each stage.
        const RATE_WITHOUT_GAIN: f64 = 265.0;
        const EACH_WARP: f64 = 200.0;
        const EACH_STAGE: f64 = 4.0;
        /// Bytes from the device-wide cache, to all multiprocessors; and from device memory for what does not fit it.
        const CACHE_RATE: f64 = 15000.0;
        const CACHE_BYTES: f64 = 14_000_000.0;
        const MISSING_RATE: f64 = 24000.0;
        const EACH_TILE: f64 = 340.0;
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
            Engine::Hopper => rows * (columns + WIDENING) * products / RATE,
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
        product + if shape.maps(encoding) { START_UNPACKED } else { START + pack }
    }

    fn direct(&self, shape: DirectShape, request: &Request, layers: f64) -> f64 {
        /// With one segment, a separate fill clears the count of doubts.
        const START: [f64; 2] = [6000.0, 5000.0];
        /// The loaders set the pace: to load one value, and to make each of its parts.
        const EACH_VALUE: f64 = 0.07;
        const EACH_PART: f64 = 0.043;
        const EACH_TILE: f64 = 100.0;
        const EACH_OUTPUT: f64 = 0.3;
        const STREAMING: f64 = 0.7;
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
