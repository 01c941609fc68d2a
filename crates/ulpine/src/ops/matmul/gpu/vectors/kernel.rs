//! The kernel: each thread sums its strands, a block adds them as a tree, and doubted sums are redone in `ieee`.

use ulpine_kernel::prelude::*;

use super::super::chain::Together;
use super::super::epilogue::{Epilogue, EpilogueSpec, Fragment};
use super::super::params::{Operands, float, sum_type};
use super::super::refined;
use super::{Source, THREADS, run_len};
use crate::device::KernelSpec;
use crate::ops::divisor::Divisor;

/// 2^80. Smaller products cannot make a sum overflow, in any order.
const HARMLESS: f32 = (1u128 << 80) as f32;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in super::super) struct Vectors {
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
    /// The base-2 logarithm of the threads that share a unit in this block.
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
