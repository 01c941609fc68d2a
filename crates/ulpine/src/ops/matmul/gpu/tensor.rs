//! A product on tensor cores, from packing to the last redone output.

use super::super::product::{Extent, Product};
use super::cost::Machine;
use super::direct::{Direct, DirectShape};
use super::fma::FmaShape;
use super::guard::{DoubtBuffers, GuardBuffers};
use super::layout::{Encoding, PackedLines, STEP};
use super::mapped::Reading;
use super::merge::{Layers, Merge};
use super::pack::{Job, Pack};
use super::params::Operands;
use super::redo::Redo;
use super::request::Request;
use super::shapes::FMA_SHAPES;
use super::tiling::{Segments, TensorCall, TensorShape};
use crate::Result;
use crate::device::Queue;

/// The list of doubted outputs shares the 16 MB of scratch that is allowed beyond operands and mask.
const MOST_LISTED: f64 = 400_000.0;

/// What a tensor-core plan needs to know besides the product.
pub(super) struct TensorRun {
    pub feed: Feed,
    pub segment_steps: usize,
    pub layers: Option<usize>,
    pub redo: RedoPlan,
}

/// How operands reach the tensor cores.
#[derive(Clone, Copy)]
pub(super) enum Feed {
    Packed(Encoding, TensorShape, [Reading; 2]),
    Direct(DirectShape),
}

/// How doubted outputs are redone.
#[derive(Clone, Copy)]
pub(super) struct RedoPlan {
    shape: FmaShape,
    nanoseconds: f64,
}

impl RedoPlan {
    pub(super) fn shapes(target: &ulpine_kernel::Target) -> impl Iterator<Item = FmaShape> {
        // A tile must cover whole words of the mask. A few sizes are enough, since each is a kernel to compile.
        [0, 3, 5].map(|i| FMA_SHAPES[i]).into_iter().filter(|shape| {
            let room_for_list = shape.shared_bytes(crate::DType::F32, true) + 2048 <= target.shared_bytes;
            room_for_list && shape.suits(target, crate::DType::F32, true)
        })
    }

    pub(super) fn new(queue: &Queue, request: &Request) -> Option<RedoPlan> {
        let machine = Machine::of(queue);
        let plans =
            Self::shapes(queue.target()).map(|shape| RedoPlan { shape, nanoseconds: machine.fma(shape, request, 1.0) });
        plans.min_by(|one, other| one.nanoseconds.total_cmp(&other.nanoseconds))
    }

    /// Doubts are listed while that takes under half as long as redoing every tile, which they seldom all need.
    fn capacity(&self, queue: &Queue, product: &Product) -> u32 {
        let strided = Operands::run_along_k(product).iter().filter(|along_k| !**along_k).count();
        let worthwhile = Machine::of(queue).scattered_outputs(self.nanoseconds / 2.0, product.k, strided);
        worthwhile.min(MOST_LISTED).min((product.batch * product.m * product.n / 8) as f64) as u32
    }
}

/// The parts of one panel's scratch memory.
struct Scratch {
    operands: Option<[PackedLines; 2]>,
    doubts: DoubtBuffers,
    /// The layers of segments summed apart, or the blocks' totals of those summed in turn.
    sums: u64,
    end: u64,
}

impl TensorRun {
    fn lay_out(&self, queue: &Queue, product: &Product, packed_b: Option<PackedLines>, start: u64) -> Scratch {
        let Product { batch, m, n, k, .. } = *product;
        let mut end = start;
        let mut take = |bytes: usize| {
            let address = end;
            end = end.saturating_add(bytes.next_multiple_of(256) as u64);
            address
        };
        let count = take(size_of::<u64>());
        let mut operand = |encoding, reading, lines, batch_stride| {
            let matrices = if batch_stride == 0 { 1 } else { batch };
            let layout = PackedLines::new(0, encoding, if reading == Reading::Packed { matrices } else { 0 }, lines, k);
            PackedLines { address: take(layout.bytes()), ..layout }
        };
        let (operands, guarded) = match self.feed {
            Feed::Packed(encoding, _, readings) => {
                let a = operand(encoding, readings[0], m, product.a.batch_stride);
                let b = packed_b.unwrap_or_else(|| operand(encoding, readings[1], n, product.b.batch_stride));
                (Some([a, b]), usize::from(encoding.guarded().is_some()))
            }
            Feed::Direct(_) => (None, 1),
        };

        let capacity = self.redo.capacity(queue, product);
        let list = take(guarded * capacity as usize * DoubtBuffers::ENTRY_BYTES);
        let mask = take(guarded * DoubtBuffers::mask_bytes([batch, m, n]));
        let sums = take(match (self.layers, self.feed) {
            (Some(count), _) => Layers::bytes(count, product.dtype, batch * m * n),
            (None, Feed::Packed(_, shape, _)) if k > self.segment_steps * STEP as usize => {
                shape.total_bytes(shape.tiles(batch, m, n), queue.info().multiprocessors)
            }
            _ => 0,
        });
        Scratch { operands, doubts: DoubtBuffers { count, list, capacity, mask }, sums, end }
    }

    pub(super) fn scratch_bytes(&self, queue: &Queue, product: &Product, packed_b: Option<PackedLines>) -> usize {
        self.lay_out(queue, product, packed_b, 0).end as usize
    }

    /// The scratch memory that a whole product may take: its operands padded to tiles, a bit an output, and 16 MB.
    pub(super) fn allowance(Extent { batch, m, n, k, .. }: Extent) -> usize {
        let operands = (m.next_multiple_of(64) + n.next_multiple_of(64)).saturating_mul(4 * k.next_multiple_of(64));
        batch.saturating_mul(operands.saturating_add(m * n / 8)).saturating_add(16_000_000)
    }

    /// Queues the product. The `u64` at `scratch` then counts the outputs that were redone.
    ///
    /// # Safety
    /// The product's matrices, `packed_b` and [`scratch_bytes`](Self::scratch_bytes) at `scratch` are valid on `queue`.
    pub(super) unsafe fn launch(
        &self,
        queue: &Queue,
        product: &Product,
        packed_b: Option<PackedLines>,
        scratch: u64,
    ) -> Result<()> {
        let TensorRun { feed, segment_steps, .. } = *self;
        let Scratch { operands, doubts, sums, .. } = self.lay_out(queue, product, packed_b, scratch);
        let unscaled = GuardBuffers { operands: None, k: product.k, doubts };
        let guard = match feed {
            Feed::Packed(encoding, ..) => {
                operands.zip(encoding.guarded()).map(|read| GuardBuffers { operands: Some(read), ..unscaled })
            }
            Feed::Direct(_) => Some(unscaled),
        };
        let redo = guard.as_ref().map(|_| Redo::of(self.redo.shape, product));
        // Whatever can fail must do so before an output is stored.
        redo.iter().try_for_each(|redo| queue.prepare(redo))?;

        let layers = self.layers.map(|count| Layers { address: sums, count, refined: false });
        // SAFETY: the caller's promise, and `lay_out` gave each part its size.
        unsafe {
            if let (Feed::Packed(encoding, shape, readings), Some(operands)) = (feed, operands) {
                let jobs = [
                    Job { from: product.a, lines: product.m, to: operands[0] },
                    Job { from: product.b.transposed(), lines: product.n, to: operands[1] },
                ];
                let first = usize::from(readings[0] != Reading::Packed);
                let end = 1 + usize::from(readings[1] == Reading::Packed && packed_b.is_none());
                if first < end {
                    Pack::launch(queue, &jobs[first..end], product.k, doubts.count)?;
                }
                let segments = layers.as_ref().map_or(Segments::InTurn(sums), Segments::Apart);
                TensorCall { encoding, shape, readings, operands, segment_steps, segments, guard: guard.as_ref() }
                    .launch(queue, product)?;
            } else if let Feed::Direct(shape) = feed {
                Direct::launch(queue, shape, product, segment_steps, layers.as_ref(), &unscaled)?;
            }
            layers.iter().try_for_each(|layers| Merge::launch(queue, product, layers, guard.as_ref()))?;
            redo.iter().try_for_each(|redo| redo.launch(queue, product, &doubts))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::super::product::Matrices;
    use super::super::layout::SEGMENT_STEPS;
    use super::super::shapes::TENSOR_SHAPES;
    use super::*;
    use crate::{DType, Device};

    /// Every panel uses the memory that was taken for the first, which is the largest.
    #[test]
    fn a_smaller_panel_needs_no_more_scratch() {
        let device = Device::open("sim:sm_90a").unwrap();
        let (queue, dtype, k) = (device.queue().unwrap(), DType::F16, 2 * SEGMENT_STEPS * STEP as usize);
        let a = Matrices { address: 0, batch_stride: 0, row_stride: k as i64, column_stride: 1 };
        let (b, c, bias, tail) = (a.transposed(), a, None, None);
        for shape in TENSOR_SHAPES {
            let feed = Feed::Packed(Encoding::Native(dtype), shape, [Reading::AlongK; 2]);
            let redo = RedoPlan { shape: FMA_SHAPES[0], nanoseconds: 0.0 };
            let run = TensorRun { feed, segment_steps: SEGMENT_STEPS, layers: None, redo };
            let product = |m| Product { dtype, batch: 1, m, n: 64, k, a, b, c, bias, alpha: 1.0, beta: 0.0, tail };
            let bytes = Vec::from_iter((1..40).map(|groups| run.scratch_bytes(queue, &product(64 * groups), None)));
            assert!(bytes.is_sorted(), "{shape}: {bytes:?}");
        }
    }
}
