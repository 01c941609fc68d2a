//! Redoes in `ieee` the outputs that the guard doubted, with no trip to the host.
//!
//! Doubts come scattered or wholesale. While they fit the list, each gets threads of its own, spread over the whole
//! device. Beyond that, every tile that has any is multiplied again, and only its doubted outputs are stored.

use ulpine_kernel::prelude::*;

use super::super::SEGMENT;
use super::super::product::Product;
use super::chain::{AHEAD, Together};
use super::epilogue::{Epilogue, EpilogueSpec, Fragment};
use super::fma::{Chunks, FmaShape, FmaTile};
use super::grid::TileGrid;
use super::guard::{DoubtBuffers, Doubts, MASK_BITS};
use super::params::Operands;
use crate::Result;
use crate::device::{Args, Grid, KernelSpec, Queue};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Redo {
    pub shape: FmaShape,
    pub along_k: [bool; 2],
    pub epilogue: EpilogueSpec,
}

impl Redo {
    pub(super) fn of(shape: FmaShape, product: &Product) -> Redo {
        Redo { shape, along_k: Operands::run_along_k(product), epilogue: EpilogueSpec::of(product) }
    }

    /// # Safety
    /// The product's matrices are valid on `queue`, and a guarded kernel has filled `doubts` for it.
    pub(super) unsafe fn launch(&self, queue: &Queue, product: &Product, doubts: &DoubtBuffers) -> Result<()> {
        let mut args = Args::new();
        Operands::push(product, &mut args);
        Epilogue::push(product, &mut args);
        Doubts::push(doubts, &mut args);
        TileGrid::push(self.shape.tile, product, product.batch, &mut args);
        // Usually there is nothing to do, so no more blocks are launched than start at once.
        let blocks = queue.info().multiprocessors * self.shape.resident.min(2);
        // SAFETY: the caller's promise; the kernel checks every index against the sizes.
        unsafe { queue.launch(self, Grid::of(blocks as usize), &args) }
    }

    /// A block takes a few outputs at a time, which often share a line.
    fn scattered(&self, operands: &Operands, epilogue: &Epilogue, doubts: &Doubts, count: Val<u32>) {
        let threads = self.shape.threads();
        let segments = operands.k.div_ceil(SEGMENT as i64).cast::<u32>();
        let wanted = (count / grid_blocks()).min(32).max(constant(threads) / segments).max(1);
        let outputs = constant(1u32) << (constant(31) - wanted.leading_zeros());
        let block = Together { operands, along_k: self.along_k, threads, ahead: AHEAD, outputs };

        range(block_index() * outputs, count).step_by(grid_blocks() * outputs).run(|first| {
            let entry = first + thread_index() % outputs;
            let place @ [batch, row, column] = doubts.entry(epilogue, entry.min(count - 1));
            let total = block.sum(place, entry.lt(count)).untyped();
            when(entry.lt(count) & thread_index().lt(outputs), || {
                epilogue.store(&Fragment::single(batch, row, column, total), &[]);
            });
        });
    }

    fn wholesale(&self, operands: &Operands, epilogue: &Epilogue, doubts: &Doubts, grid: &TileGrid) {
        let tile = FmaTile::new(self.shape, operands, self.along_k.map(Chunks::usual), true);
        let found = shared_array::<u32>("found", 1);
        let (threads, [rows, columns]) = (self.shape.threads(), self.shape.tile);
        grid.for_each(|place, _| {
            let first = place.corner;
            let word = |row: Val<u32>, column: Val<u32>| {
                let exists = row.lt(epilogue.m) & column.lt(epilogue.n);
                doubts.word(epilogue, place.layer, row, column).load_if(exists, 0, Access::Plain)
            };

            sync_block();
            when(thread_index().eq(0), || found.store(0));
            sync_block();
            range(thread_index(), rows * columns / MASK_BITS).step_by(threads).run(|i| {
                when(word(first[0] + i % rows, first[1] + i / rows * MASK_BITS).ne(0), || _ = found.atomic_or(1));
            });
            sync_block();

            when(found.load().ne(0), || {
                let (sums, _) = tile.multiply(place.layer, first, [epilogue.m, epilogue.n], [constant(0), operands.k]);
                let trusted = |row: &u32| {
                    let runs = (0..).zip(&sums.column_offsets).step_by(sums.run).map(|(j, offset)| {
                        let column = sums.column + *offset;
                        (!word(sums.row + *row, column) >> (column % MASK_BITS) & ((1 << sums.run) - 1)) << j
                    });
                    runs.fold(constant(0), |bits, run| bits | run)
                };
                epilogue.store(&sums, &sums.row_offsets.iter().map(trusted).collect::<Vec<_>>());
            });
        });
    }
}

impl KernelSpec for Redo {
    fn build(&self, target: &'static Target) -> Result<Kernel, BuildError> {
        build("matmul_redo", target, Block::of(self.shape.threads()).resident(self.shape.resident.min(2)), || {
            let (operands, epilogue, doubts) =
                (Operands::declare(DType::F32), Epilogue::declare(self.epilogue), Doubts::declare());
            let grid = TileGrid::declare(self.shape.tile);
            await_previous_kernel();
            release_next_kernel();
            let count = doubts.count.load();
            return_if(count.eq(0));
            let listed = count.le(doubts.capacity.cast::<u64>());
            if_else(
                listed,
                || self.scattered(&operands, &epilogue, &doubts, count.cast()),
                || self.wholesale(&operands, &epilogue, &doubts, &grid),
            );
        })
    }
}
