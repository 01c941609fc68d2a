//! The order in which a kernel's blocks take the output's tiles.
//!
//! They walk down bands of rows, so that the tiles in flight form a square and share operands in the cache.

use ulpine_kernel::prelude::*;

use super::super::product::Product;
use crate::device::Args;
use crate::ops::divisor::Divisor;

/// Rows of tiles in a band.
const BAND: u32 = 16;

/// The tiles of a batch of products, or of each of their segments of K where those are summed apart.
pub(super) struct TileGrid {
    tile: [u32; 2],
    pub count: Val<u32>,
    whole_bands: Val<u32>,
    in_layer: Divisor,
    in_band: Divisor,
    last_height: Divisor,
    products: Divisor,
}

/// Where one tile lies.
#[derive(Clone, Copy)]
pub(super) struct TilePlace {
    /// The matrix that it is written to, which is that of this product and segment.
    pub layer: Val<u32>,
    pub batch: Val<u32>,
    pub segment: Val<u32>,
    /// Its first row and column.
    pub corner: [Val<u32>; 2],
}

/// The tiles in one output of `m`×`n`.
pub(super) fn tile_count(tile: [u32; 2], m: usize, n: usize) -> usize {
    m.div_ceil(tile[0] as usize) * n.div_ceil(tile[1] as usize)
}

impl TileGrid {
    pub(super) fn declare(tile: [u32; 2]) -> TileGrid {
        let [count, whole_bands] = ["tiles", "whole_bands"].map(param);
        let [in_layer, in_band, last_height, products] =
            ["in_layer", "in_band", "last_height", "products"].map(Divisor::declare);
        TileGrid { tile, count, whole_bands, in_layer, in_band, last_height, products }
    }

    /// Pushes the grid of a `product` that is written as `layers` matrices, and gives its count.
    pub(super) fn push(tile: [u32; 2], product: &Product, layers: usize, args: &mut Args) -> usize {
        let (rows, columns) = (product.m.div_ceil(tile[0] as usize), product.n.div_ceil(tile[1] as usize));
        let (count, band) = (layers * tile_count(tile, product.m, product.n), BAND as usize);
        args.value(count as u32).value((rows / band) as u32);
        [rows * columns, band * columns, rows % band, product.batch].iter().for_each(|x| Divisor::push(*x, args));
        count
    }

    pub(super) fn place(&self, index: Val<u32>) -> TilePlace {
        let [layer, in_layer] = self.in_layer.divide(index);
        let [segment, batch] = self.products.divide(layer);
        let [band, in_band] = self.in_band.divide(in_layer);
        let (is_whole, [column, row]) = (band.lt(self.whole_bands), self.last_height.divide(in_band));
        let (row, column) = (select(is_whole, in_band % BAND, row), select(is_whole, in_band / BAND, column));
        TilePlace { layer, batch, segment, corner: [(band * BAND + row) * self.tile[0], column * self.tile[1]] }
    }

    /// Calls `work` with each tile of a block that stays for several, and with whether another follows.
    pub(super) fn for_each(&self, work: impl FnOnce(TilePlace, Val<bool>)) {
        let tiles = range(block_index(), self.count).step_by(grid_blocks());
        tiles.run(|index| work(self.place(index), (index + grid_blocks()).lt(self.count)));
    }
}
