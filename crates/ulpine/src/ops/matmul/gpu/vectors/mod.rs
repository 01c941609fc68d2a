//! A vector times a matrix, in an order that reads the matrix at full speed in either layout.
//!
//! K is cut into *runs* of 16 bytes, each a chain of FMAs from +0. An output's runs are dealt out in turn to its
//! *strands*, whose number is a power of two and follows from the shapes. Each strand adds its runs in order, and the
//! strands are added as a binary tree. In float32 that is within 22 + K/64 units of 2^-24·S.
//!
//! A thread has one strand of one output, or of 16 bytes of neighbouring outputs if it reads them together. Where
//! strands are short and many, it has several neighbouring ones, and adds the bottom of the tree itself.
//! Where a block cannot hold all of an output's strands, a second launch adds the top of the tree.

mod kernel;

pub(super) use kernel::Vectors;

use super::super::product::{Extent, Matrices, Product};
use super::epilogue::{Epilogue, EpilogueSpec};
use super::merge::Layers;
use super::params::Operands;
use crate::device::{Args, Grid, Queue};
use crate::ops::divisor::Divisor;
use crate::{DType, Result};

const THREADS: u32 = 512;
/// Enough to keep a card's memory busy.
const THREADS_IN_ALL: usize = 1 << 16;
/// With fewer, a strand's additions would outgrow the promise of `fp32`.
const LEAST_STRANDS: usize = 16;
/// Each of the two launches adds at most a block's threads.
const MOST_STRANDS: usize = (THREADS * THREADS) as usize;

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

/// How one call's strands are spread over threads and blocks. It serves each of the call's panels.
#[derive(Clone, Copy)]
pub(super) struct Spread {
    source: Source,
    strands_each: u32,
    /// The threads that share a unit, and those of them that share a block.
    sharers: u32,
    in_block: u32,
}

impl Spread {
    pub(super) fn of(product: &Product, strands: u32) -> Spread {
        let Product { dtype, a, b, .. } = *product;
        let along_k = b.transposed().runs_along_rows();
        let aligned = [a, if along_k { b.transposed() } else { b }]
            .map(|rows: Matrices| rows.has_aligned_rows(dtype, run_len(dtype) as u32));
        Spread::new(dtype, product.extent(), strands, along_k, aligned)
    }

    /// For a matrix that is B. The vector and the matrix are `aligned` if their rows in memory start at 16 bytes.
    pub(super) fn new(dtype: DType, extent: Extent, strands: u32, along_k: bool, aligned: [bool; 2]) -> Spread {
        let (Extent { batch, n, k, .. }, run) = (extent, run_len(dtype));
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
        Spread { source, strands_each, sharers, in_block }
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

    /// The units in each row of the output, and in all.
    fn units(&self, dtype: DType, Extent { batch, m, n, .. }: Extent) -> [usize; 2] {
        let in_row = n.div_ceil(self.source.columns(dtype) as usize);
        [in_row, batch * m * in_row]
    }

    fn blocks_in_layer(&self, dtype: DType, extent: Extent) -> usize {
        self.units(dtype, extent)[1].div_ceil((THREADS / self.in_block) as usize)
    }

    /// Those of the first launch.
    pub(super) fn blocks(&self, dtype: DType, extent: Extent) -> usize {
        self.blocks_in_layer(dtype, extent) * self.layers().unwrap_or(1)
    }

    /// # Safety
    /// The product's matrices, and room for its [`layers`](Self::layers) at `scratch`, are valid on `queue`.
    pub(super) unsafe fn launch(&self, queue: &Queue, product: &Product, scratch: u64) -> Result<()> {
        let (dtype, extent) = (product.dtype, product.extent());
        let launch = |spread: &Spread, written: &Product, finishes| {
            let Spread { source, strands_each, sharers, in_block } = *spread;
            let ([in_row, units], mut args) = (spread.units(dtype, extent), Args::new());
            Operands::push(product, &mut args);
            args.pointer(scratch).value(product.batch as u32).value(units as u32);
            args.value(sharers * strands_each).value(in_block.ilog2());
            [spread.blocks_in_layer(dtype, extent), in_row, product.m]
                .iter()
                .for_each(|count| Divisor::push(*count, &mut args));
            Epilogue::push(written, &mut args);
            let kernel = Vectors {
                dtype,
                source,
                strands_each,
                finishes,
                streams: product.m == 1 && source != Source::Layers,
                epilogue: EpilogueSpec::of(written),
            };
            // SAFETY: the caller's promise; the kernel checks every index against the sizes.
            unsafe { queue.launch(&kernel, Grid::of(spread.blocks(dtype, extent)), &args) }
        };
        let Some(count) = self.layers() else { return launch(self, product, true) };
        launch(self, &Layers { address: scratch, count, refined: false }.as_output(product), false)?;
        let sharers = count as u32;
        launch(&Spread { source: Source::Layers, strands_each: 1, sharers, in_block: sharers }, product, true)
    }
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
