//! A vector times a matrix, in an order that reads the matrix at full speed in either layout.
//!
//! K is cut into *runs* of 16 bytes, each a chain of FMAs from +0. An output's runs are dealt out in turn to its
//! *strands*, whose number is a power of two and follows from the shapes. Each strand adds its runs in order, and the
//! strands are added as a binary tree. In float32 that is within 22 + K/64 units of 2^-24·S.
//!
//! A thread has one strand of one output, or of 16 bytes of neighbouring outputs if it reads them together. Where
//! strands are short and many, it has several neighbouring ones, and adds the bottom of the tree itself.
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
use crate::ops::divisor::Divisor;

const THREADS: u32 = 512;
/// Enough to keep a card's memory busy.
const THREADS_IN_ALL: usize = 1 << 16;
/// With fewer, a strand's additions would outgrow the promise of `fp32`.
const LEAST_STRANDS: usize = 16;
/// Each of the two launches adds at most a block's threads.
const MOST_STRANDS: usize = (THREADS * THREADS) as usize;
/// 2^80. Smaller products cannot make a sum overflow, in any order.
const HARMLESS: f32 = (1u128 << 80) as f32;

fn run_len(dtype: DType) -> usize {
    16 / dtype.size()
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
    /// Whether neighbouring threads take neighbouring outputs, and not neighbouring strands.
    fn goes_across(self) -> bool {
        matches!(self, Source::Operands { along_k: false, .. })
    }

    /// The neighbouring outputs of each thread, which make a *unit*.
    fn columns(self, dtype: DType) -> u32 {
        if matches!(self, Source::Operands { along_k: false, wide: [_, true] }) { run_len(dtype) as u32 } else { 1 }
    }

    /// The runs that a thread has in flight: as many as 40 registers hold, and a power of two.
    fn runs_at_once(self, dtype: DType) -> u32 {
        let Source::Operands { wide, .. } = self else { return 1 };
        let [vector, matrix] = wide.map(|wide| if wide { 4 } else { run_len(dtype).max(4) as u32 });
        1 << (40 / (vector + self.columns(dtype) * matrix)).clamp(1, 4).ilog2()
    }
}

/// How one call's strands are spread over threads and blocks.
#[derive(Clone, Copy)]
pub(super) struct Spread {
    source: Source,
    strands_each: u32,
    /// Those of all the products.
    units: usize,
    /// The threads that share a unit, and those of them that share a block.
    sharers: u32,
    in_block: u32,
}

impl Spread {
    pub(super) fn of(product: &Product, strands: u32) -> Spread {
        let Product { dtype, batch, a, b, m, n, k, .. } = *product;
        let along_k = b.transposed().runs_along_rows();
        let aligned = [a, if along_k { b.transposed() } else { b }]
            .map(|rows: Matrices| rows.has_aligned_rows(dtype, run_len(dtype) as u32));
        Spread::new(dtype, Extent { batch, m, n, k }, strands, along_k, aligned)
    }

    /// For a matrix that is B. The vector and the matrix are `aligned` if their rows in memory start at 16 bytes.
    pub(super) fn new(dtype: DType, extent: Extent, strands: u32, along_k: bool, aligned: [bool; 2]) -> Spread {
        let (Extent { batch, m, n, k }, run) = (extent, run_len(dtype));
        // On a small product, several outputs to a thread would leave most of the card idle.
        let all_strands = extent.outputs().saturating_mul(strands as usize);
        let has_units = all_strands >= THREADS_IN_ALL / 4 * run && n.is_multiple_of(run);
        let source = Source::Operands { along_k, wide: [aligned[0], aligned[1] && (along_k || has_units)] };
        let (columns, at_once) = (source.columns(dtype) as usize, source.runs_at_once(dtype).min(strands));
        // Starting and finishing a thread takes more instructions than a short strand does.
        let has_spare_threads = all_strands >= 2 * THREADS_IN_ALL * at_once as usize;
        let strands_each = if !along_k && columns == 1 && has_spare_threads { at_once } else { 1 };
        let sharers = strands / strands_each;

        let units_in = |bytes: usize| (bytes / dtype.size()).min(n.next_power_of_two()).div_ceil(columns) as u32;
        // A block reads whole cache lines across K, or less if that spares a small product a second launch.
        let is_small = (batch * n).saturating_mul(k) < (8 << 20) / dtype.size();
        let neighbours = match units_in(if columns > 1 { 64 } else { 16 }) {
            _ if along_k => 1,
            least if sharers * least <= THREADS && (is_small || columns > 1) => least,
            _ => units_in(if columns > 1 { 128 } else { 256 }),
        };
        let in_block = sharers.min(THREADS / neighbours).max(sharers / THREADS);
        Spread { source, strands_each, units: batch * m * n.div_ceil(columns), sharers, in_block }
    }

    /// Whether the matrix is read 16 bytes at a time.
    pub(super) fn is_wide(&self) -> bool {
        matches!(self.source, Source::Operands { wide: [_, true], .. })
    }

    /// The values of the matrix that a warp reads from one cache line at once, if it reads across K.
    pub(super) fn neighbours(&self, dtype: DType) -> Option<u32> {
        let in_block = THREADS / self.in_block * self.source.columns(dtype);
        self.source.goes_across().then(|| in_block.min(32))
    }

    /// The blocks that share each output, if there are several.
    pub(super) fn layers(&self) -> Option<usize> {
        Some((self.sharers / self.in_block) as usize).filter(|count| *count > 1)
    }

    fn blocks_in_layer(&self) -> usize {
        self.units.div_ceil((THREADS / self.in_block) as usize)
    }

    /// Those of the first launch.
    pub(super) fn blocks(&self) -> usize {
        self.blocks_in_layer() * self.layers().unwrap_or(1)
    }

    /// # Safety
    /// The product's matrices, and room for its [`layers`](Self::layers) at `scratch`, are valid on `queue`.
    pub(super) unsafe fn launch(&self, queue: &Queue, product: &Product, scratch: u64) -> Result<()> {
        let launch = |spread: &Spread, written: &Product, finishes| {
            let Spread { source, strands_each, units, sharers, in_block } = *spread;
            let mut args = Args::new();
            Operands::push(product, &mut args);
            args.pointer(scratch).value(product.batch as u32).value(units as u32);
            args.value(sharers * strands_each).value(in_block.ilog2());
            let in_row = product.n.div_ceil(source.columns(product.dtype) as usize);
            [spread.blocks_in_layer(), in_row, product.m].iter().for_each(|count| Divisor::push(*count, &mut args));
            Epilogue::push(written, &mut args);
            let kernel = Vectors {
                dtype: product.dtype,
                source,
                strands_each,
                finishes,
                streams: product.m == 1 && source != Source::Layers,
                epilogue: EpilogueSpec::of(written),
            };
            // SAFETY: the caller's promise; the kernel checks every index against the sizes.
            unsafe { queue.launch(&kernel, Grid::of(spread.blocks()), &args) }
        };
        let Some(count) = self.layers() else { return launch(self, product, true) };
        launch(self, &Layers { address: scratch, count, refined: false }.as_output(product), false)?;
        let (units, sharers) = (product.batch * product.m * product.n, count as u32);
        launch(&Spread { source: Source::Layers, strands_each: 1, units, sharers, in_block: sharers }, product, true)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Vectors {
    pub dtype: DType,
    pub source: Source,
    /// The neighbouring strands of one thread: a power of two, and at most its [runs in flight](Source::runs_at_once).
    pub strands_each: u32,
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
    units: Val<u32>,
    strands: Val<u32>,
    /// The base-2 logarithm of [`Spread::in_block`].
    sharer_bits: Val<u32>,
    blocks_in_layer: Divisor,
    units_in_row: Divisor,
    rows: Divisor,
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
                units: param("units"),
                strands: param("strands"),
                sharer_bits: param("sharer_bits"),
                blocks_in_layer: Divisor::declare("blocks_in_layer"),
                units_in_row: Divisor::declare("units_in_row"),
                rows: Divisor::declare("rows"),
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
        constant(THREADS) >> self.sharer_bits
    }

    /// The block's layer; and the batch, row and first column of its unit of this number, and whether that exists.
    fn place(&self, unit: Val<u32>) -> (Val<u32>, [Val<u32>; 3], Val<bool>) {
        let [layer, block] = self.blocks_in_layer.divide(block_index());
        let unit = block * self.units_in_block() + unit;
        // Threads past the last unit repeat it, since they must take part in the tree.
        let [line, in_line] = self.units_in_row.divide(unit.min(self.units - 1));
        let [batch, row] = self.rows.divide(line);
        (layer, [batch, row, in_line * self.columns], unit.lt(self.units))
    }

    fn run(&self) {
        let (thread, in_block) = (thread_index(), constant(1u32) << self.sharer_bits);
        let has_doubts = (self.spec.finishes && self.spec.dtype == DType::F32).then(|| {
            let flag = shared_array::<u32>("has doubts", 1);
            flag.store_if(thread.eq(0), 0);
            sync_block();
            flag
        });
        // Neighbouring threads read neighbouring memory.
        let (unit, sharer, distance) = match self.spec.source.goes_across() {
            false => (thread >> self.sharer_bits, thread & (in_block - 1), constant(1)),
            true => {
                let units = self.units_in_block();
                (thread & (units - 1), (thread << self.sharer_bits) / THREADS, units)
            }
        };
        let (layer, place @ [batch, row, column], _) = self.place(unit);
        let sums = match self.spec.source {
            Source::Operands { wide, .. } => {
                self.own_strands(place, (layer * in_block + sharer) * self.spec.strands_each, wide)
            }
            Source::Layers => {
                let line = (sharer * self.products + batch) * self.epilogue.m + row;
                vec![Var::new(self.layers.at(line * self.epilogue.n + column).load())]
            }
        };

        let shared = shared_array_of("sums", sum_type(self.spec.dtype), THREADS * self.columns);
        for apart in (0..THREADS.ilog2()).map(|bit| 1u32 << bit) {
            when(distance.le(apart) & (distance * in_block).gt(apart), || add_across(&sums, apart, shared));
        }
        when(sharer.eq(0), || {
            for (j, sum) in (0u32..).zip(&sums) {
                shared.at(unit * self.columns).plus(j).store(*sum);
                has_doubts.inspect(|flag| when(is_doubted(sum.get().typed()), || _ = flag.atomic_or(1)));
            }
        });
        sync_block();
        self.finish(shared, has_doubts.map(|flag| flag.load().ne(0)));
    }

    /// The total of the thread's strands, which start at number `first_strand`, for each of its columns.
    fn own_strands(
        &self,
        [batch, row, column]: [Val<u32>; 3],
        first_strand: Val<u32>,
        wide: [bool; 2],
    ) -> Vec<Var<Untyped>> {
        let (Operands { a, b, k }, &Vectors { dtype, source, strands_each, .. }) = (self.operands, self.spec);
        let run = run_len(dtype) as u32;
        let strands = Vec::from_iter((0..strands_each).map(|_| Strand::new(sum_type(dtype), self.columns)));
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

        let (stride, whole) = ((self.strands * run).cast::<i64>(), k / i64::from(run) * i64::from(run));
        let laps = source.runs_at_once(dtype) / strands_each;
        range((first_strand * run).cast::<i64>(), whole).step_by(stride * i64::from(laps)).run(|first| {
            let starts = (0..laps).flat_map(|lap| {
                (0..strands_each).map(move |strand| first + stride * i64::from(lap) + i64::from(strand * run))
            });
            let runs = Vec::from_iter(starts.map(|first| read(first, &|_| first.lt(whole), true)));
            strands.iter().cycle().zip(runs).for_each(|(strand, [vector, matrix])| strand.add(&vector, &matrix));
        });
        let last_strand = ((whole / i64::from(run)).cast::<u32>() & (self.strands - 1)) - first_strand;
        when(whole.lt(k) & last_strand.lt(strands_each), || {
            let [vector, matrix] = read(whole, &|i| (whole + i64::from(i)).lt(k), false);
            for (number, strand) in (0u32..).zip(&strands) {
                when(last_strand.eq(number), || strand.add(&vector, &matrix));
            }
        });
        let total = |column: usize| {
            let mut sums = Vec::from_iter(strands.iter().map(|strand| strand.sum(column, dtype)));
            while sums.len() > 1 {
                sums = sums.chunks(2).map(|pair| pair[0] + pair[1]).collect();
            }
            Var::new(sums[0])
        };
        (0..self.columns as usize).map(total).collect()
    }

    /// Stores the block's outputs, whose sums are in `shared`. Whole float32 sums may have doubts among them.
    fn finish(&self, shared: Shared<Untyped>, has_doubts: Option<Val<bool>>) {
        let count = self.units_in_block() * self.columns;
        let outputs = count.min(THREADS);
        return_if(thread_index().ge(outputs) & !has_doubts.unwrap_or_else(|| constant(false)));
        range(0, count).step_by(outputs).run(|first| {
            let output = first + (thread_index() & (outputs - 1));
            let (layer, [batch, row, column], exists) = self.place(output / self.columns);
            let (column, sum) = (column + output % self.columns, Var::new(shared.at(output).load()));
            if let Some(has_doubts) = has_doubts {
                let wanted = exists & is_doubted(sum.get().typed());
                sum.update(|sum| (sum.typed::<f32>() + 0.0).untyped());
                when(has_doubts, || {
                    let operands = &self.operands;
                    let block = Together { operands, along_k: [false; 2], threads: THREADS, ahead: 8, outputs };
                    let ieee = block.sum([batch, row, column], wanted).untyped();
                    sum.update(|sum| select(wanted, ieee, sum));
                });
            }
            when(exists & thread_index().lt(outputs), || {
                self.epilogue.store(&Fragment::single(layer * self.products + batch, row, column, sum.get()), &[]);
            });
        });
    }
}

/// One strand of a thread's columns, with the largest factors that it has met.
struct Strand {
    sums: Vec<Var<Untyped>>,
    vector_top: Var<Untyped>,
    column_tops: Vec<Var<Untyped>>,
}

impl Strand {
    fn new(sum_type: DType, columns: u32) -> Strand {
        let zero = || Var::new(float(sum_type, 0.0));
        let [sums, column_tops] = [(); 2].map(|()| (0..columns).map(|_| zero()).collect());
        Strand { sums, vector_top: zero(), column_tops }
    }

    /// Adds a run. `matrix` has all the columns of one k together.
    fn add(&self, vector: &[Val<Untyped>], matrix: &[Val<Untyped>]) {
        let dtype = self.vector_top.get().dtype();
        let note = |top: Var<Untyped>, value: Val<Untyped>| top.update(|top| top.max(value.abs()));
        let mut chains = vec![float(dtype, 0.0); self.sums.len()];
        for (x, values) in vector.iter().zip(matrix.chunks(self.sums.len())) {
            let x = x.cast_to(dtype);
            note(self.vector_top, x);
            for ((chain, top), value) in chains.iter_mut().zip(&self.column_tops).zip(values) {
                *chain = x.mul_add(value.cast_to(dtype), *chain);
                note(*top, value.cast_to(dtype));
            }
        }
        self.sums.iter().zip(chains).for_each(|(sum, chain)| sum.update(|sum| sum + chain));
    }

    /// One column's sum, which is [marked] if the operands are float32.
    fn sum(&self, column: usize, operands: DType) -> Val<Untyped> {
        let (sum, tops) = (self.sums[column].get(), [self.vector_top, self.column_tops[column]]);
        if operands == DType::F32 { marked(sum.typed(), tops.map(|top| top.get().typed())).untyped() } else { sum }
    }
}

/// Whether a whole float32 sum may not keep the promise, so that the `ieee` one must replace it.
fn is_doubted(sum: Val<f32>) -> Val<bool> {
    sum.reinterpret::<u32>().ne((-0f32).to_bits()) & !refined::stands(sum)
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
                    assert!(spread.in_block.max(spread.sharers / spread.in_block) <= THREADS, "{product:?}");
                }
            }
        }
    }
}
