//! The tiled `ieee` kernel: a block to each tile, or to each tile and segment.

mod stager;
mod tile;

pub(super) use stager::Chunks;
pub(super) use tile::{FmaShape, FmaTile};
use ulpine_kernel::prelude::*;

use super::super::SEGMENT;
use super::super::product::Product;
use super::epilogue::{Epilogue, EpilogueSpec, Fragment};
use super::grid::TileGrid;
use super::merge::Layers;
use super::params::Operands;
use super::refined;
use crate::Result;
use crate::device::{Args, Grid, KernelSpec, Queue};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Fma {
    pub dtype: DType,
    pub shape: FmaShape,
    pub chunks: [Chunks; 2],
    pub many_segments: bool,
    pub apart: bool,
    /// Whether B is long, and only one tile reads each part of it.
    pub streams: bool,
    /// Whether the product was transposed to suit a thin tile, and its epilogue is the original's.
    pub turned: bool,
    pub epilogue: EpilogueSpec,
}

impl Fma {
    /// Queues `product`, or with `layers` each of its segments apart.
    ///
    /// # Safety
    /// The product's matrices and the layers are valid on `queue`.
    pub(super) unsafe fn launch(
        queue: &Queue,
        shape: FmaShape,
        product: &Product,
        layers: Option<&Layers>,
    ) -> Result<()> {
        let written = layers.map_or(*product, |layers| layers.as_output(product));
        let (written, turned) = written.for_epilogue(shape.is_thin());
        let kernel = Fma {
            dtype: product.dtype,
            shape,
            chunks: Chunks::of(product),
            many_segments: layers.is_none() && product.k > SEGMENT,
            apart: layers.is_some(),
            streams: shape.is_thin() && product.m <= shape.tile[0] as usize,
            turned,
            epilogue: EpilogueSpec::of(&written),
        };
        let mut args = Args::new();
        Operands::push(product, &mut args);
        let tiles = TileGrid::push(shape.tile, product, written.batch, &mut args);
        Epilogue::push(&written, &mut args);

        // SAFETY: the caller's promise; the kernel checks every index against the sizes.
        unsafe { queue.launch(&kernel, Grid::of(tiles), &args) }
    }
}

impl KernelSpec for Fma {
    fn build(&self, target: &'static Target) -> Result<Kernel, BuildError> {
        build("matmul_fma", target, self.shape.block(self.dtype), || {
            let operands = Operands::declare(self.dtype);
            let place = TileGrid::declare(self.shape.tile).place(block_index());
            let epilogue = Epilogue::declare(self.epilogue);
            release_next_kernel();

            let first_k = place.segment.cast::<i64>() * SEGMENT as i64;
            let end_k = if self.many_segments { operands.k } else { operands.k.min(first_k + SEGMENT as i64) };
            let mut tile = FmaTile::new(self.shape, &operands, self.chunks, self.many_segments);
            if self.streams {
                tile.stream_b();
            }

            let size = if self.turned { [epilogue.n, epilogue.m] } else { [epilogue.m, epilogue.n] };
            let (ieee, refined) = tile.multiply(place.batch, place.corner, size, [first_k, end_k]);
            let mut fragment = Fragment { batch: place.layer, ..ieee };
            if self.shape.refined && self.apart {
                epilogue.store(&fragment, &[]);
                (fragment.batch, fragment.sums) = (place.layer + epilogue.batch, refined);
            } else {
                fragment.sums.iter_mut().zip(refined).for_each(|(sum, refined)| *sum = refined::result(*sum, refined));
            }
            if self.turned { tile.finish_turned(&fragment, &epilogue) } else { tile.finish(&fragment, &epilogue) }
        })
    }
}
