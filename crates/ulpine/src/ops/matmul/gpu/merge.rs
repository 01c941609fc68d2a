//! The second half of a product that was split along K: adds the segments' sums in order, and finishes the outputs.

use ulpine_kernel::prelude::*;

use super::super::product::{Matrices, Product};
use super::epilogue::{Epilogue, EpilogueSpec, Fragment};
use super::guard::{Guard, GuardBuffers, Line, MASK_BITS};
use super::params::{float, sum_type};
use super::refined;
use crate::Result;
use crate::device::{Args, Grid, KernelSpec, Queue};

const THREADS: u32 = 128;
/// Layers that a thread reads at once.
const AHEAD: u32 = 16;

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
        let mut args = Args::new();
        args.pointer(layers.address).value(layers.count as u32).value(pitch as u32);
        Epilogue::push(product, &mut args);
        guard.iter().for_each(|guard| Guard::push(guard, &mut args));
        let threads = product.batch * product.m * pitch;
        let by_warps = guard.is_none() && Merge::takes_warps(layers.count, threads);
        let kernel = Merge {
            guarded: guard.is_some(),
            scaled: guard.is_some_and(|guard| guard.operands.is_some()),
            by_warps,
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
            let (layers, count, pitch) =
                (pointer_param_of("layers", dtype), param::<u32>("count"), param::<u32>("pitch"));
            let epilogue = Epilogue::declare(self.epilogue);
            let guard = self.guarded.then(if self.scaled { Guard::declare } else { Guard::declare_unscaled });
            release_next_kernel();
            await_previous_kernel();

            let Epilogue { batch: products, m, n, .. } = epilogue;
            let (lanes, ahead) = (self.lanes(), if self.by_warps { AHEAD / 2 } else { AHEAD });
            let (index, lane) = ((block_index() * THREADS + thread_index()) / lanes, thread_index() % lanes);
            let (line, column) = (index / pitch, index % pitch);
            let batch = (line / m).min(products - 1);
            // Threads past the last matrix stay, for the guard's shuffles, in rows below it.
            let row = line - batch * m;
            let inside = row.lt(m) & column.lt(n);

            let (nothing, layer_len) = (float(dtype, -0.0), (products * m * n).cast::<u64>());
            let totals: Vec<_> =
                (0..=u32::from(self.refined)).map(|order| (count * order, Var::new(nothing))).collect();
            range(0, count).step_by(ahead * lanes).run(|first| {
                let read = |order: Val<u32>, i: u32| {
                    let from = layers.at((order + first + lane).cast::<u64>() * layer_len).at(line * n + column);
                    from.at(layer_len * u64::from(i * lanes)).load_if(
                        inside & (first + lane + i * lanes).lt(count),
                        nothing,
                        Access::Plain,
                    )
                };
                let sums: Vec<_> = totals
                    .iter()
                    .flat_map(|&(order, total)| (0..ahead).map(move |i| (total, read(order, i))))
                    .collect();
                for (total, sum) in sums {
                    let of_lane = |from: u32| if self.by_warps { sum.shuffle(lane_index() - lane + from) } else { sum };
                    (0..lanes).for_each(|from| total.update(|total| total + of_lane(from)));
                }
            });

            let total =
                totals[1..].iter().fold(totals[0].1.get(), |ieee, (_, total)| refined::result(ieee, total.get()));
            let fragment = Fragment::single(batch, row, column, total);
            match guard {
                Some(guard) => {
                    let [rows, columns] = [(0, row, m), (1, column, n)].map(|(side, line, lines)| match self.scaled {
                        true => Line::load(guard.line(side, batch, line.min(lines - 1)), 1)[0],
                        false => Line { unscale: constant(1.0), floor: constant(0.0) },
                    });
                    guard.finish(&epilogue, fragment, &[rows], &[columns], MASK_BITS);
                }
                None => when(lane.eq(0), || epilogue.store(&fragment, &[])),
            }
        })
    }
}
