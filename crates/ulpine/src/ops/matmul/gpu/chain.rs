//! The untiled `ieee` kernel: a thread to each output, or to each output and segment.
//!
//! It serves where a tile would be mostly padding: long sums with few outputs, and batches of the tiniest matrices.

use ulpine_kernel::prelude::*;

use super::super::SEGMENT;
use super::super::product::Product;
use super::epilogue::{Epilogue, EpilogueSpec, Fragment};
use super::merge::Layers;
use super::params::{Lines, Operands, float, sum_type, vector_width};
use crate::Result;
use crate::device::{Args, Grid, KernelSpec, Queue};

const THREADS: u32 = 128;
/// Values of each operand that a thread has in flight.
pub(super) const AHEAD: u32 = 32;

/// One segment of one output's sum, by a single thread that reads `ahead` words of each operand at once.
pub(super) fn chain(
    operands: &Operands,
    along_k: [bool; 2],
    [batch, row, column]: [Val<u32>; 3],
    segment: Val<u32>,
    ahead: u32,
) -> Val<Untyped> {
    let first_k = segment.cast::<i64>() * SEGMENT as i64;
    let count = (operands.k - first_k).min(SEGMENT as i64).cast::<u32>();
    let sides = [(operands.a, row, along_k[0]), (operands.b, column, along_k[1])]
        .map(|(operand, line, along_k)| (operand, operand.at(batch, line, first_k), along_k));
    let dtype = sum_type(sides[0].1.dtype());
    let sum = Var::new(float(dtype, 0.0));
    let add = |k: Val<u32>, count: u32| {
        let [a, b] = sides.map(|(operand, first, along_k)| read(&operand, first, k, count, along_k));
        a.into_iter().zip(b).for_each(|(a, b)| sum.update(|sum| a.cast_to(dtype).mul_add(b.cast_to(dtype), sum)));
    };
    let ahead = ahead * 4 / dtype.size() as u32;
    let in_bulk = count / ahead * ahead;
    range(0, in_bulk).step_by(ahead).run(|k| add(k, ahead));
    range(in_bulk, count).unroll(4).run(|k| add(k, 1));
    sum.get()
}

/// A whole block of threads that makes a few float32 `ieee` sums at a time.
pub(super) struct Together<'a> {
    pub operands: &'a Operands,
    pub along_k: [bool; 2],
    pub threads: u32,
    pub ahead: u32,
    /// A power of two. Neighbouring threads take neighbouring outputs, and the rest of the block goes along K.
    pub outputs: Val<u32>,
}

impl Together<'_> {
    /// The sum at `place`, where it is `wanted`, in the block's first `outputs` threads.
    pub(super) fn sum(&self, place: [Val<u32>; 3], wanted: Val<bool>) -> Val<f32> {
        let Together { operands, along_k, threads, ahead, outputs } = *self;
        let (sums, total) = (shared_array::<f32>("segment sums", threads), Var::new(-0f32));
        let segments = operands.k.div_ceil(SEGMENT as i64).cast::<u32>();
        let (lane, lanes) = (thread_index() / outputs, constant(threads) / outputs);
        range(0, segments).step_by(lanes).run(|done| {
            when(wanted & (done + lane).lt(segments), || {
                sums.at(thread_index()).store(chain(operands, along_k, place, done + lane, ahead).typed::<f32>());
            });
            sync_block();
            range(0, select(wanted & lane.eq(0), lanes.min(segments - done), 0)).unroll(4).run(|lane| {
                total.update(|total| total + sums.at(lane * outputs + thread_index()).load());
            });
            sync_block();
        });
        total.get()
    }
}

fn read(operand: &Lines, first: Global<Untyped>, k: Val<u32>, count: u32, along_k: bool) -> Vec<Val<Untyped>> {
    let from = first.at(k.cast::<i64>() * operand.k_stride());
    let one_by_one = || {
        let elements = std::iter::successors(Some(from), |element| Some(element.at(operand.k_stride())));
        elements.take(count as usize).map(|element| element.load_with(Access::ReadOnly)).collect()
    };
    let width = vector_width(first.dtype()) as usize;
    if !along_k || count == 1 {
        return one_by_one();
    }
    let values: Vec<_> = (0..count).map(|_| Var::new(constant_of(first.dtype(), 0))).collect();
    let keep = |read: Vec<Val<Untyped>>| values.iter().zip(read).for_each(|(value, read)| value.set(read));
    let in_vectors =
        || (0..count).step_by(width).flat_map(|k| from.plus(k).load_vector(width, Access::ReadOnly)).collect();
    if_else(operand.aligned, || keep(in_vectors()), || keep(one_by_one()));
    values.into_iter().map(Var::get).collect()
}

/// The parameters of a kernel that takes its outputs one by one.
pub(super) struct Untiled {
    pub operands: Operands,
    products: Val<u32>,
    pub segments_each: Val<u32>,
    pub epilogue: Epilogue,
}

impl Untiled {
    pub(super) fn declare(dtype: DType, epilogue: EpilogueSpec) -> Untiled {
        release_next_kernel();
        Untiled {
            operands: Operands::declare(dtype),
            products: param("products"),
            segments_each: param("segments_each"),
            epilogue: Epilogue::declare(epilogue),
        }
    }

    /// The arguments, and the product as the kernel writes it.
    pub(super) fn args(product: &Product, layers: Option<&Layers>) -> (Args, Product) {
        let written = layers.map_or(*product, |layers| layers.as_output(product));
        let segments_each = if layers.is_some() { 1 } else { product.k.div_ceil(SEGMENT).max(1) };
        let mut args = Args::new();
        Operands::push(product, &mut args);
        args.value(product.batch as u32).value(segments_each as u32);
        Epilogue::push(&written, &mut args);
        (args, written)
    }

    /// The layer that output number `output` is written to; its batch, row and column; and its first segment.
    pub(super) fn place(&self, output: Val<u32>) -> (Val<u32>, [Val<u32>; 3], Val<u32>) {
        let (line, column) = (output / self.epilogue.n, output % self.epilogue.n);
        let (layer, row) = (line / self.epilogue.m, line % self.epilogue.m);
        (layer, [layer % self.products, row, column], layer / self.products)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Chains {
    pub dtype: DType,
    pub along_k: [bool; 2],
    pub epilogue: EpilogueSpec,
}

impl Chains {
    /// Queues `product`, or with `layers` each of its segments apart.
    ///
    /// # Safety
    /// The product's matrices and the layers are valid on `queue`.
    pub(super) unsafe fn launch(queue: &Queue, product: &Product, layers: Option<&Layers>) -> Result<()> {
        let (mut args, written) = Untiled::args(product, layers);
        let (along_k, epilogue) = (Operands::run_along_k(product), EpilogueSpec::of(&written));
        let chains = written.batch * product.m * product.n;
        // A multiprocessor reads one cache line at a time, so a few chains are spread over all of them.
        let in_block = chains.div_ceil(queue.info().multiprocessors as usize).clamp(1, THREADS as usize);
        args.value(in_block as u32);
        let grid = Grid::of(chains.div_ceil(in_block));
        // SAFETY: the caller's promise; the kernel checks every index against the sizes.
        unsafe { queue.launch(&Chains { dtype: product.dtype, along_k, epilogue }, grid, &args) }
    }
}

impl KernelSpec for Chains {
    fn build(&self, target: &'static Target) -> Result<Kernel, BuildError> {
        build("matmul_chains", target, Block::of(THREADS).resident(4), || {
            let untiled = Untiled::declare(self.dtype, self.epilogue);
            let Untiled { operands, ref epilogue, segments_each, .. } = untiled;
            let in_block = param::<u32>("in_block");
            let (layer, [batch, row, column], first) = untiled.place(block_index() * in_block + thread_index());
            return_if(layer.ge(epilogue.batch) | thread_index().ge(in_block));
            let total = Var::new(float(sum_type(self.dtype), -0.0));
            for_range(first, first + segments_each, |segment| {
                total.update(|total| total + chain(&operands, self.along_k, [batch, row, column], segment, AHEAD));
            });
            epilogue.store(&Fragment::single(layer, row, column, total.get()), &[]);
        })
    }
}
