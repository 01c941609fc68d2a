//! A vector times a matrix, in an order that reads the matrix at full speed in either layout.
//!
//! K is cut into *runs* of 16 bytes, each a chain of FMAs from +0. An output's runs are dealt out in turn to its
//! *strands*, whose number is a power of two and follows from the shapes. Each strand adds its runs in order, and the
//! strands are added as a binary tree. In float32 that is within 22 + K/64 units of 2^-24·S.
//!
//! A thread has one strand of one output, or of 16 bytes of neighbouring outputs if it reads them together.
//! Where a block cannot hold all of an output's strands, a second launch adds the top of the tree.

use ulpine_kernel::prelude::*;

use super::super::product::{Extent, Matrices, Product};
use super::chain::Together;
use super::epilogue::{Epilogue, EpilogueSpec, Fragment};
use super::merge::Layers;
use super::params::{Operands, float, sum_type};
use super::refined;
use crate::Result;
use crate::device::{Args, Grid, KernelSpec, Queue};

pub(super) const THREADS: u32 = 512;
/// Enough to keep a card's memory busy.
const THREADS_IN_ALL: usize = 1 << 16;
/// With fewer, a strand's additions would outgrow the promise of `fp32`.
const LEAST_STRANDS: usize = 16;
/// Each of the two launches adds at most a block's threads.
const MOST_STRANDS: usize = (THREADS * THREADS) as usize;
/// 2^80. Smaller products cannot make a sum overflow, in any order.
const HARMLESS: f32 = (1u128 << 80) as f32;

pub(super) fn run_len(dtype: DType) -> usize {
    16 / dtype.size()
}

/// Whether threads may take several outputs each. On a small product, that would leave most of the card idle.
pub(super) fn is_large(dtype: DType, outputs: usize, strands: u32) -> bool {
    outputs.saturating_mul(strands as usize) >= THREADS_IN_ALL / 4 * run_len(dtype)
}

/// The strands of each output.
pub(super) fn strands(dtype: DType, extent: Extent) -> u32 {
    let filling = (THREADS_IN_ALL * run_len(dtype) / extent.outputs().max(1)).clamp(LEAST_STRANDS, MOST_STRANDS);
    // A strand has about four runs, or eight if one block can then hold them all.
    let runs = extent.k.div_ceil(run_len(dtype));
    let most = if runs <= 8 * THREADS as usize { runs.div_ceil(4).min(THREADS as usize) } else { runs.div_ceil(4) };
    filling.min(most).next_power_of_two() as u32
}

/// What a thread reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Source {
    /// Whether the matrix runs along K, and whether the vector and the matrix can be read 16 bytes at a time.
    Operands { along_k: bool, wide: [bool; 2] },
    /// One sum that a block of the first launch left.
    Layers,
}

impl Source {
    fn of(product: &Product, strands: u32) -> Source {
        let Product { dtype, batch, a, b, m, n, .. } = *product;
        let (along_k, run) = (b.transposed().runs_along_rows(), run_len(dtype));
        let is_wide = |rows: Matrices| rows.has_aligned_rows(dtype, run as u32);
        let is_large = is_large(dtype, batch * m * n, strands);
        let wide = [
            is_wide(a),
            if along_k { is_wide(b.transposed()) } else { is_large && is_wide(b) && n.is_multiple_of(run) },
        ];
        Source::Operands { along_k, wide }
    }

    /// Whether neighbouring threads take neighbouring outputs, and not neighbouring strands.
    fn goes_across(self) -> bool {
        matches!(self, Source::Operands { along_k: false, .. })
    }

    /// The neighbouring outputs of each thread, which make a *unit*.
    fn columns(self, dtype: DType) -> u32 {
        if matches!(self, Source::Operands { along_k: false, wide: [_, true] }) { run_len(dtype) as u32 } else { 1 }
    }
}

/// How one call's strands are spread over blocks.
#[derive(Clone, Copy)]
pub(super) struct Spread {
    source: Source,
    strands: u32,
    /// The strands of one output that share a block.
    in_block: u32,
}

impl Spread {
    pub(super) fn of(product: &Product, strands: u32) -> Spread {
        let source = Source::of(product, strands);
        let columns = source.columns(product.dtype) as usize;
        let units_in =
            |bytes: usize| (bytes / product.dtype.size()).min(product.n.next_power_of_two()).div_ceil(columns) as u32;
        // A block reads whole cache lines across K, or less if that spares a small product a second launch.
        let is_small = product.batch * product.n * product.k * product.dtype.size() < 8 << 20;
        let neighbours = match units_in(if columns > 1 { 64 } else { 16 }) {
            _ if !source.goes_across() => 1,
            least if strands * least <= THREADS && (is_small || columns > 1) => least,
            _ => units_in(if columns > 1 { 128 } else { 256 }),
        };
        Spread { source, strands, in_block: strands.min(THREADS / neighbours).max(strands / THREADS) }
    }

    /// The blocks that share each output, if there are several.
    pub(super) fn layers(&self) -> Option<usize> {
        Some((self.strands / self.in_block) as usize).filter(|count| *count > 1)
    }

    /// # Safety
    /// The product's matrices, and room for its [`layers`](Self::layers) at `scratch`, are valid on `queue`.
    pub(super) unsafe fn launch(&self, queue: &Queue, product: &Product, scratch: u64) -> Result<()> {
        let launch = |spread: &Spread, written: &Product, finishes| {
            let Spread { source, strands, in_block } = *spread;
            let mut args = Args::new();
            Operands::push(product, &mut args);
            args.pointer(scratch).value(product.batch as u32).value(strands).value(in_block.ilog2());
            Epilogue::push(written, &mut args);
            let units = product.batch * product.m * product.n.div_ceil(source.columns(product.dtype) as usize);
            let blocks = units.div_ceil((THREADS / in_block) as usize) * (strands / in_block) as usize;
            let kernel = Vectors {
                dtype: product.dtype,
                source,
                finishes,
                streams: product.m == 1 && source != Source::Layers,
                epilogue: EpilogueSpec::of(written),
            };
            // SAFETY: the caller's promise; the kernel checks every index against the sizes.
            unsafe { queue.launch(&kernel, Grid::of(blocks), &args) }
        };
        let Some(count) = self.layers() else { return launch(self, product, true) };
        launch(self, &Layers { address: scratch, count, refined: false }.as_output(product), false)?;
        launch(&Spread { source: Source::Layers, strands: count as u32, in_block: count as u32 }, product, true)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Vectors {
    pub dtype: DType,
    pub source: Source,
    /// Whether its sums are whole, and not bound for a layer.
    pub finishes: bool,
    /// Whether the matrix is read only once, and so should not push other data out of the cache.
    pub streams: bool,
    pub epilogue: EpilogueSpec,
}

/// The kernel's parameters, and its block's share of the work.
struct Team<'a> {
    spec: &'a Vectors,
    operands: Operands,
    layers: Global<Untyped>,
    products: Val<u32>,
    strands: Val<u32>,
    /// The base-2 logarithm of [`Spread::in_block`].
    strand_bits: Val<u32>,
    epilogue: Epilogue,
    columns: u32,
}

impl KernelSpec for Vectors {
    fn build(&self, target: &'static Target) -> Result<Kernel, BuildError> {
        build("matmul_vectors", target, Block::of(THREADS).resident(2), || {
            let team = Team {
                spec: self,
                operands: Operands::declare(self.dtype),
                layers: pointer_param_of("layers", sum_type(self.dtype)),
                products: param("products"),
                strands: param("strands"),
                strand_bits: param("strand_bits"),
                epilogue: Epilogue::declare(self.epilogue),
                columns: self.source.columns(self.dtype),
            };
            await_previous_kernel();
            release_next_kernel();
            team.run();
        })
    }
}

impl Team<'_> {
    fn units_in_block(&self) -> Val<u32> {
        constant(THREADS) >> self.strand_bits
    }

    /// The block's layer; and the batch, row and first column of its unit of this number, and whether that exists.
    fn place(&self, unit: Val<u32>) -> (Val<u32>, [Val<u32>; 3], Val<bool>) {
        let (m, in_row) = (self.epilogue.m, self.epilogue.n.div_ceil(self.columns));
        let (units, blocks) = (self.products * m * in_row, grid_blocks() / (self.strands >> self.strand_bits));
        let unit = block_index() % blocks * self.units_in_block() + unit;
        // Threads past the last unit repeat it, since they must take part in the tree.
        let (line, in_line) = (unit.min(units - 1) / in_row, unit.min(units - 1) % in_row);
        (block_index() / blocks, [line / m, line % m, in_line * self.columns], unit.lt(units))
    }

    fn run(&self) {
        let (thread, in_block) = (thread_index(), constant(1u32) << self.strand_bits);
        // Neighbouring threads read neighbouring memory.
        let (unit, strand, distance) = match self.spec.source.goes_across() {
            false => (thread >> self.strand_bits, thread & (in_block - 1), constant(1)),
            true => (thread % self.units_in_block(), thread / self.units_in_block(), self.units_in_block()),
        };
        let (layer, place @ [batch, row, column], _) = self.place(unit);
        let sums = match self.spec.source {
            Source::Operands { wide, .. } => self.strand(place, layer * in_block + strand, wide),
            Source::Layers => {
                let line = (strand * self.products + batch) * self.epilogue.m + row;
                vec![Var::new(self.layers.at(line * self.epilogue.n + column).load())]
            }
        };

        let shared = shared_array_of("sums", sum_type(self.spec.dtype), THREADS * self.columns);
        for apart in (0..THREADS.ilog2()).map(|bit| 1u32 << bit) {
            when(distance.le(apart) & (distance * in_block).gt(apart), || add_across(&sums, apart, shared));
        }
        when(strand.eq(0), || {
            (0u32..).zip(&sums).for_each(|(j, sum)| shared.at(unit * self.columns).plus(j).store(*sum))
        });
        sync_block();
        self.finish(shared);
    }

    /// The sums of one strand, for each of the thread's columns.
    fn strand(&self, [batch, row, column]: [Val<u32>; 3], strand: Val<u32>, wide: [bool; 2]) -> Vec<Var<Untyped>> {
        let (Operands { a, b, k }, run) = (self.operands, run_len(self.spec.dtype) as u32);
        let zero = float(sum_type(self.spec.dtype), 0.0);
        let new = |count: u32| Vec::from_iter((0..count).map(|_| Var::new(zero)));
        let (sums, vector_top, column_tops) = (new(self.columns), Var::new(zero), new(self.columns));
        let note = |top: Var<Untyped>, value: Val<Untyped>| top.update(|top| top.max(value.abs()));

        let add = |vector: &[Val<Untyped>], matrix: &[Val<Untyped>]| {
            let mut chains = vec![zero; sums.len()];
            for (x, values) in vector.iter().zip(matrix.chunks(sums.len())) {
                let x = x.cast_to(zero.dtype());
                note(vector_top, x);
                for ((chain, top), value) in chains.iter_mut().zip(&column_tops).zip(values) {
                    *chain = x.mul_add(value.cast_to(x.dtype()), *chain);
                    note(*top, value.cast_to(x.dtype()));
                }
            }
            sums.iter().zip(chains).for_each(|(sum, chain)| sum.update(|sum| sum + chain));
        };
        let access = if self.spec.streams { Access::Streaming } else { Access::ReadOnly };
        let sides = [(a, row, 1, wide[0], Access::ReadOnly), (b, column, self.columns, wide[1], access)];
        let read = |first: Val<i64>, exists: &dyn Fn(u32) -> Val<bool>, is_whole: bool| {
            sides.map(|(operand, line, columns, wide, access)| {
                let (from, zero) = (operand.at(batch, line, first), constant_of(self.spec.dtype, 0));
                if wide && is_whole && columns == 1 {
                    return from.load_vector_if(run as usize, exists(0), zero, access);
                }
                let places = std::iter::successors(Some(from), |place| Some(place.at(operand.k_stride())));
                (0..run)
                    .zip(places)
                    .flat_map(|(i, place)| place.load_vector_if(columns as usize, exists(i), zero, access))
                    .collect()
            })
        };

        // As many runs are in flight as 40 registers hold.
        let registers = |wide: bool| if wide { 4 } else { run.max(4) };
        let at_once = (40 / (registers(wide[0]) + self.columns * registers(wide[1]))).clamp(1, 4);
        let (stride, whole) = ((self.strands * run).cast::<i64>(), k / i64::from(run) * i64::from(run));
        range((strand * run).cast::<i64>(), whole).step_by(stride * i64::from(at_once)).run(|first| {
            let starts = (0..at_once).map(|i| first + stride * i64::from(i));
            let runs = Vec::from_iter(starts.map(|first| read(first, &|_| first.lt(whole), true)));
            runs.iter().for_each(|[vector, matrix]| add(vector, matrix));
        });
        let last_strand = (whole / i64::from(run)).cast::<u32>() & (self.strands - 1);
        when(whole.lt(k) & strand.eq(last_strand), || {
            let [vector, matrix] = read(whole, &|i| (whole + i64::from(i)).lt(k), false);
            add(&vector, &matrix);
        });
        if self.spec.dtype == DType::F32 {
            let tops = |top: Var<Untyped>| [vector_top, top].map(|top| top.get().typed::<f32>());
            sums.iter()
                .zip(column_tops)
                .for_each(|(sum, top)| sum.update(|sum| marked(sum.typed(), tops(top)).untyped()));
        }
        sums
    }

    /// Stores the block's outputs, whose sums are in `shared`.
    fn finish(&self, shared: Shared<Untyped>) {
        let count = self.units_in_block() * self.columns;
        let outputs = count.min(THREADS);
        range(0, count).step_by(outputs).run(|first| {
            let output = first + thread_index() % outputs;
            let (layer, [batch, row, column], exists) = self.place(output / self.columns);
            let (column, sum) = (column + output % self.columns, Var::new(shared.at(output).load()));
            let exists = exists & column.lt(self.epilogue.n);
            if self.spec.finishes && self.spec.dtype == DType::F32 {
                sum.update(|sum| self.settled(sum.typed(), [batch, row, column], exists, outputs).untyped());
            }
            when(exists & thread_index().lt(outputs), || {
                self.epilogue.store(&Fragment::single(layer * self.products + batch, row, column, sum.get()), &[]);
            });
        });
    }

    /// A whole float32 sum, or the `ieee` one where it does not keep the promise. The whole block calls this.
    fn settled(&self, sum: Val<f32>, place: [Val<u32>; 3], exists: Val<bool>, outputs: Val<u32>) -> Val<f32> {
        let is_nothing = sum.reinterpret::<u32>().eq((-0f32).to_bits());
        let is_doubted = exists & !is_nothing & !refined::stands(sum);
        let (result, any) = (Var::new(sum + 0.0), shared_array::<u32>("any doubted", 1));
        when(thread_index().eq(0), || any.store(0));
        sync_block();
        when(is_doubted, || _ = any.atomic_or(1));
        sync_block();
        when(any.load().ne(0), || {
            let block = Together { operands: &self.operands, along_k: [false; 2], threads: THREADS, ahead: 8, outputs };
            let ieee = block.sum(place, is_doubted);
            result.update(|result| select(is_doubted, ieee, result));
        });
        sync_block();
        result.get()
    }
}

/// A strand's float32 sum, with what its largest factors tell: NaN if some order of adding might overflow, and -0 if
/// every product is zero. No sum is -0 otherwise, so the tree gives -0 only for an output that is exactly zero.
fn marked(sum: Val<f32>, [first, second]: [Val<f32>; 2]) -> Val<f32> {
    let is_nothing = first.min(second).eq(0.0) & sum.eq(0.0);
    select(is_nothing, -0.0, select((first * second).lt(HARMLESS), sum, f32::NAN))
}

/// One level of the tree: each thread adds the sums of the one whose index differs by the bit `apart`.
fn add_across(sums: &[Var<Untyped>], apart: u32, shared: Shared<Untyped>) {
    if apart < target().lanes {
        return sums.iter().for_each(|sum| sum.update(|sum| sum + sum.shuffle_xor(apart)));
    }
    let places = |thread: Val<u32>| (0u32..).map(move |j| shared.at(thread).plus(j * THREADS));
    sums.iter().zip(places(thread_index())).for_each(|(sum, place)| place.store(*sum));
    sync_block();
    sums.iter().zip(places(thread_index() ^ apart)).for_each(|(sum, theirs)| sum.update(|sum| sum + theirs.load()));
    sync_block();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_launches_hold_every_strand() {
        for (dtype, n) in
            [DType::F16, DType::F32, DType::F64].into_iter().flat_map(|dtype| (1..=130).map(move |n| (dtype, n)))
        {
            for (k, address) in [1, 5000, 131_104, 1 << 30].into_iter().flat_map(|k| [(k, 0), (k, 8)]) {
                let rows = |row_stride: usize| Matrices {
                    address,
                    batch_stride: 0,
                    row_stride: row_stride as i64,
                    column_stride: 1,
                };
                for b in [rows(n), rows(k).transposed()] {
                    let (a, c, bias, tail) = (rows(0), rows(0), None, None);
                    let product = Product { dtype, batch: 1, m: 1, n, k, a, b, c, bias, alpha: 1.0, beta: 0.0, tail };
                    let spread = Spread::of(&product, strands(dtype, Extent::single(1, n, k)));
                    assert!(spread.in_block.max(spread.strands / spread.in_block) <= THREADS, "{product:?}");
                }
            }
        }
    }
}
