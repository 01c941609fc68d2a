//! One operand's way from global memory, through registers, into shared memory, where it lies as `[k][line]`.

use ulpine_kernel::prelude::*;

use super::super::super::product::{Matrices, Product};
use super::super::params::{Lines, float, vector_width};

/// A thread moves four values at a time.
pub(super) const CHUNK: u32 = 4;

/// Which values make a chunk, and which chunks a warp reads together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in super::super) enum Chunks {
    AlongK,
    AcrossK,
    /// For lines along K that cannot be read in vectors. A chunk has four lines and a warp goes along K, so that its
    /// narrow reads meet each cache line once, and not four times.
    Interleaved,
}

impl Chunks {
    /// Those that suit any alignment.
    pub(in super::super) fn usual(along_k: bool) -> Chunks {
        if along_k { Chunks::AlongK } else { Chunks::AcrossK }
    }

    /// The best for A and for B.
    pub(super) fn of(&Product { dtype, a, b, .. }: &Product) -> [Chunks; 2] {
        [a, b.transposed()].map(|lines: Matrices| match lines.runs_along_rows() {
            true if !lines.has_aligned_rows(dtype, vector_width(dtype)) => Chunks::Interleaved,
            along_k => Chunks::usual(along_k),
        })
    }
}

/// Chunks along K that one warp reads from a line: up to a whole cache line.
fn chunks_across(depth: u32) -> u32 {
    (depth / CHUNK).min(8)
}

/// Each chunk of K is skewed by this many elements, so that a warp's transposing stores meet all 32 banks.
fn skew(depth: u32) -> u32 {
    32 / chunks_across(depth)
}

/// The room for one step, with either kind of skew.
pub(super) fn staged_len(lines: u32, depth: u32) -> u32 {
    depth * (lines + CHUNK)
}

pub(super) struct Stager {
    pub operand: Lines,
    pub chunks: Chunks,
    pub lines: u32,
    pub depth: u32,
    pub threads: u32,
    pub buffers: Shared<Untyped>,
    /// Stands in beyond K. A's is -0 and B's +0: adding their product, -0, changes no sum, not even a zero's sign.
    pub padding: f32,
    pub access: Access,
}

/// A [`Stager`] at work on one tile.
pub(super) struct Feed<'a> {
    stager: &'a Stager,
    /// This thread's first chunk of the next step.
    from: Var<Pointer<Untyped, GlobalSpace>>,
    to: Shared<Untyped>,
    lines_left: Val<i32>,
    k: Val<u32>,
    active: Val<bool>,
    has_vectors: Val<bool>,
    held: Vec<Vec<Var<Untyped>>>,
}

impl Stager {
    pub(super) fn offset(&self, line: Val<u32>, k: Val<u32>) -> Val<u32> {
        match self.chunks {
            Chunks::Interleaved => k * (self.lines + CHUNK) + line,
            _ => k * self.lines + k / CHUNK * skew(self.depth) + line,
        }
    }

    /// The line and K of chunk number `chunk`. They add up: those of `thread + i * threads` are the sums of the two's.
    fn place(&self, chunk: Val<u32>) -> [Val<u32>; 2] {
        let across = chunks_across(self.depth);
        match self.chunks {
            Chunks::AlongK => {
                [chunk / across % self.lines, (chunk % across + chunk / (across * self.lines) * across) * CHUNK]
            }
            Chunks::AcrossK => [chunk % (self.lines / CHUNK) * CHUNK, chunk / (self.lines / CHUNK)],
            Chunks::Interleaved => [chunk / self.depth * CHUNK, chunk % self.depth],
        }
    }

    pub(super) fn feed(
        &self,
        batch: Val<u32>,
        first_line: Val<u32>,
        line_count: Val<u32>,
        first_k: Val<i64>,
    ) -> Feed<'_> {
        let [line, k] = self.place(thread_index());
        let chunks = self.lines * self.depth / CHUNK;
        let zero = constant_of(self.operand.matrices.first.dtype(), 0);
        Feed {
            stager: self,
            from: Var::new(self.operand.at(batch, first_line + line, first_k + k.cast::<i64>())),
            to: self.buffers.at(self.offset(line, k)),
            lines_left: (line_count - first_line - line).cast(),
            k,
            active: if chunks < self.threads { thread_index().lt(chunks) } else { constant(true) },
            has_vectors: self.operand.aligned
                & (constant(self.chunks == Chunks::AlongK)
                    | (line_count % CHUNK).eq(0)
                    | (first_line + self.lines).le(line_count)),
            held: (0..chunks.div_ceil(self.threads)).map(|_| (0..CHUNK).map(|_| Var::new(zero)).collect()).collect(),
        }
    }
}

impl Feed<'_> {
    fn places(&self) -> impl Iterator<Item = ([Val<u32>; 2], &[Var<Untyped>])> {
        (0..).zip(&self.held).map(|(i, held)| (self.stager.place(constant(i * self.stager.threads)), &held[..]))
    }

    /// Starts reading the next step, of which `k_left` values exist.
    pub(super) fn fetch(&self, k_left: Val<i32>) {
        let Stager { operand, chunks, depth, padding, access, .. } = *self.stager;
        let along_k = chunks == Chunks::AlongK;
        let (line_stride, k_stride, from) = (operand.line_stride(), operand.k_stride(), self.from.get());
        // Whole steps need no padding, and what is held for lines beyond the edge feeds no output that is stored.
        let contiguous = |width: usize| {
            let (line_stride, k_stride) = if along_k { (line_stride, constant(1)) } else { (constant(1), k_stride) };
            for ([line, k], held) in self.places() {
                let chunk = from.at(line.cast::<i64>() * line_stride + k.cast::<i64>() * k_stride);
                for (first, held) in (0..CHUNK).step_by(width).zip(held.chunks(width)) {
                    when((if along_k { line } else { line + first }).cast::<i32>().lt(self.lines_left), || {
                        held.iter().zip(chunk.plus(first).load_vector(width, access)).for_each(|(to, x)| to.set(x));
                    });
                }
            }
        };
        let one_by_one = || {
            let (k_left, padding) = (k_left - self.k.cast::<i32>(), float(from.dtype(), padding));
            let (line_stride, k_stride, lines_left) =
                (line_stride.opaque(), k_stride.opaque(), self.lines_left.opaque());
            for ([line, k], held) in self.places() {
                let mut element = from.at(line.cast::<i64>() * line_stride + k.cast::<i64>() * k_stride);
                for (e, held) in (0..CHUNK).zip(held) {
                    let (line, k) = if along_k { (line, k + e) } else { (line + e, k) };
                    let exists = line.cast::<i32>().lt(lines_left) & k.cast::<i32>().lt(k_left);
                    held.set(element.load_if(exists, padding, access));
                    element = element.at(if along_k { k_stride } else { line_stride });
                }
            }
        };
        let (whole, in_vectors) = (k_left.ge(depth as i32), || contiguous(vector_width(from.dtype()) as usize));
        let otherwise =
            || if_else(whole & (if along_k { k_stride } else { line_stride }).eq(1), || contiguous(1), one_by_one);
        when(self.active, || match chunks {
            Chunks::Interleaved => one_by_one(),
            _ => if_else(whole & self.has_vectors, in_vectors, otherwise),
        });
        self.from.set(from.at(k_stride * i64::from(depth)));
    }

    /// Writes what was fetched to one of the two buffers.
    pub(super) fn stage(&self, buffer: Val<u32>) {
        let stager = self.stager;
        let to = self.to.at(buffer * staged_len(stager.lines, stager.depth));
        when(self.active, || {
            for ([line, k], held) in self.places() {
                let values: Vec<_> = held.iter().map(|held| held.get().cast_to(to.dtype())).collect();
                let chunk = to.at(stager.offset(line, k));
                if stager.chunks == Chunks::AlongK {
                    (0..CHUNK).zip(values).for_each(|(e, value)| chunk.plus(e * stager.lines).store(value));
                } else {
                    store_run(chunk, &values);
                }
            }
        });
    }
}

pub(super) fn store_run(to: Shared<Untyped>, values: &[Val<Untyped>]) {
    let width = vector_width(to.dtype()) as usize;
    (0u32..)
        .step_by(width)
        .zip(values.chunks(width))
        .for_each(|(at, run)| to.plus(at).store_vector(run, Access::Plain));
}

pub(super) fn load_run(from: Shared<Untyped>, count: u32) -> Vec<Val<Untyped>> {
    let width = vector_width(from.dtype()).min(count) as usize;
    (0..count).step_by(width).flat_map(|at| from.plus(at).load_vector(width, Access::Plain)).collect()
}
