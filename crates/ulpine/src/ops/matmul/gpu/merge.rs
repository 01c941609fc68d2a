//! The second half of a product that was split along K: adds the segments' sums in order, and finishes the outputs.

use ulpine_kernel::prelude::*;

use super::super::product::{Matrices, Product};
use super::epilogue::{Epilogue, EpilogueSpec, Fragment};
use super::guard::{Guard, GuardBuffers, Line, MASK_BITS};
use super::params::{float, sum_type};
use super::refined;
use crate::Result;
use crate::device::{Args, Grid, KernelSpec, Queue};
use crate::ops::divisor::Divisor;

const THREADS: u32 = 128;
/// Sums that a thread reads at once.
const AHEAD: u32 = 16;
/// From this many outputs on, there are threads to spare, and starting each takes longer than its sums do.
const MANY_OUTPUTS: usize = 1 << 17;

/// Scratch memory for the sums of each segment, as `[segment][batch][row][column]`.
pub(super) struct Layers {
    pub address: u64,
    pub count: usize,
    /// Whether as many layers of [refined](super::refined) sums follow.
    pub refined: bool,
}

impl Layers {
    pub(super) fn bytes(count: usize, dtype: DType, outputs: usize) -> usize {
        count.saturating_mul(outputs).saturating_mul(sum_type(dtype).size())
    }

    /// What the first half writes: a larger batch of bare sums.
    pub(super) fn as_output(&self, product: &Product) -> Product {
        let (m, n) = (product.m as i64, product.n as i64);
        let c = Matrices { address: self.address, batch_stride: m * n, row_stride: n, column_stride: 1 };
        Product {
            dtype: sum_type(product.dtype),
            batch: self.count * product.batch,
            c,
            bias: None,
            tail: None,
            alpha: 1.0,
            beta: 0.0,
            ..*product
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Merge {
    pub guarded: bool,
    /// Whether the guard reads packed operands' lines. If not, it doubts only sums that are NaN.
    pub scaled: bool,
    /// Whether 32 lanes read each output's layers, and hand them on to be added.
    pub by_warps: bool,
    /// A thread takes one column of a *band* of this many rows.
    pub rows: u32,
    pub refined: bool,
    pub epilogue: EpilogueSpec,
}

impl Merge {
    /// With few outputs and many layers, a thread to each output would spend its time waiting for memory.
    pub(super) fn takes_warps(layers: usize, outputs: usize) -> bool {
        layers >= 128 && outputs <= 1024
    }

    fn lanes(&self) -> u32 {
        if self.by_warps { 32 } else { 1 }
    }

    /// # Safety
    /// The product's outputs, the layers and the guard's buffers are valid on `queue`.
    pub(super) unsafe fn launch(
        queue: &Queue,
        product: &Product,
        layers: &Layers,
        guard: Option<&GuardBuffers>,
    ) -> Result<()> {
        // The guard's mask is written a word at a time, by threads that then must share a row.
        let pitch = product.n.next_multiple_of(if guard.is_some() { MASK_BITS as usize } else { 1 });
        let rows = if product.m >= 16 && product.batch * product.m * product.n >= MANY_OUTPUTS { 4 } else { 1 };
        let (bands, mut args) = (product.m.div_ceil(rows as usize), Args::new());
        args.pointer(layers.address).value(layers.count as u32);
        [pitch, bands].iter().for_each(|count| Divisor::push(*count, &mut args));
        Epilogue::push(product, &mut args);
        guard.iter().for_each(|guard| Guard::push(guard, &mut args));
        let threads = product.batch * bands * pitch;
        let by_warps = guard.is_none() && Merge::takes_warps(layers.count, threads);
        let kernel = Merge {
            guarded: guard.is_some(),
            scaled: guard.is_some_and(|guard| guard.operands.is_some()),
            by_warps,
            rows,
            refined: layers.refined,
            epilogue: EpilogueSpec::of(product),
        };
        // SAFETY: the caller's promise; the kernel checks every index against the sizes.
        unsafe {
            queue.launch(&kernel, Grid::of((threads * kernel.lanes() as usize).div_ceil(THREADS as usize)), &args)
        }
    }
}

impl KernelSpec for Merge {
    fn build(&self, target: &'static Target) -> Result<Kernel, BuildError> {
        build("matmul_merge", target, Block::of(THREADS), || {
            let dtype = sum_type(self.epilogue.dtype);
            let (layers, count) = (pointer_param_of("layers", dtype), param::<u32>("count"));
            let [pitch, bands] = ["pitch", "bands"].map(Divisor::declare);
            let epilogue = Epilogue::declare(self.epilogue);
            let guard = self.guarded.then(if self.scaled { Guard::declare } else { Guard::declare_unscaled });
            release_next_kernel();
            await_previous_kernel();

            let Epilogue { batch: products, m, n, .. } = epilogue;
            let (lanes, ahead) = (self.lanes(), if self.by_warps { AHEAD / 2 } else { AHEAD / self.rows });
            let (index, lane) = ((block_index() * THREADS + thread_index()) / lanes, thread_index() % lanes);
            let [band, column] = pitch.divide(index);
            let batch = bands.divide(band)[0].min(products - 1);
            // Threads past the last matrix stay, for the guard's shuffles, in rows below it.
            let row = (band - batch * bands.value) * self.rows;

            let (nothing, layer_len) = (float(dtype, -0.0), (products * m * n).cast::<u64>());
            let orders = 1 + u32::from(self.refined);
            let totals =
                Vec::from_iter((0..self.rows * orders).map(|i| (row + i / orders, i % orders, Var::new(nothing))));
            let read = |first: Val<u32>| {
                let sum = move |row: Val<u32>, order: u32, i: u32| {
                    let layer = layers.at((count * order + first + lane).cast::<u64>() * layer_len);
                    let from = layer.at(layer_len * u64::from(i * lanes)).at((batch * m + row) * n + column);
                    let exists = row.lt(m) & column.lt(n) & (first + lane + i * lanes).lt(count);
                    from.load_if(exists, nothing, Access::Plain)
                };
                Vec::from_iter(totals.iter().flat_map(|&(row, order, _)| (0..ahead).map(move |i| sum(row, order, i))))
            };
            // A warp's additions take as long as its wait for memory, so it reads a turn ahead.
            let next = self.by_warps.then(|| Vec::from_iter(read(constant(0)).into_iter().map(Var::new)));
            range(0, count).step_by(ahead * lanes).run(|first| {
                let sums = next.as_ref().map_or_else(|| read(first), |next| next.iter().map(|sum| sum.get()).collect());
                if let Some(next) = &next {
                    next.iter().zip(read(first + ahead * lanes)).for_each(|(next, sum)| next.set(sum));
                }
                for (&(.., total), sums) in totals.iter().zip(sums.chunks(ahead as usize)) {
                    for (sum, from) in sums.iter().flat_map(|sum| (0..lanes).map(move |from| (*sum, from))) {
                        let sum = if self.by_warps { sum.shuffle_in_team(from, lanes) } else { sum };
                        total.update(|total| total + sum);
                    }
                }
            });

            let totals = Vec::from_iter(totals.iter().map(|(.., total)| total.get()));
            let sums = totals.chunks(orders as usize).flat_map(|sums| sums.iter().copied().reduce(refined::result));
            let (row_offsets, column_offsets) = ((0..self.rows).collect(), vec![0]);
            let fragment = Fragment { batch, row, column, row_offsets, column_offsets, run: 1, sums: sums.collect() };
            match guard {
                Some(guard) => {
                    let line = |side, line: Val<u32>, lines: Val<u32>, is_doubted| match self.scaled {
                        true => Line::load(guard.line(side, batch, line.min(lines - 1)), 1)[0],
                        false => Line { unscale: constant(1.0), floor: select(is_doubted, f32::INFINITY, 0.0) },
                    };
                    // The guard's test of several sums at once passes over NaN, so each one's row tells of it.
                    let rows = (0..).zip(&fragment.sums).map(|(i, sum)| line(0, row + constant(i), m, sum.ne(*sum)));
                    let (rows, columns) = (Vec::from_iter(rows), [line(1, column, n, constant(false))]);
                    guard.finish(&epilogue, fragment, &rows, &columns, MASK_BITS);
                }
                None => when(lane.eq(0), || epilogue.store(&fragment, &[])),
            }
        })
    }
}
