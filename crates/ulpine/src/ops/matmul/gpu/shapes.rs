//! The tile shapes that each kernel comes in, the targets that they suit, and their names.

use std::fmt;

use ulpine_kernel::{DType, Target};

use super::bound;
use super::doubles::DoublesShape;
use super::fma::FmaShape;
use super::grid::tile_count;
use super::layout::Encoding;
use super::portable::Warps;
use super::tiling::{Engine, TensorShape};

const fn fma(tile: [u32; 2], each: [u32; 2], depth: u32, resident: u32) -> FmaShape {
    FmaShape { tile, each, depth, resident, refined: false }
}

/// Large tiles reuse the most. Small ones fill the card sooner, and take deep steps to hide memory's latency.
pub(super) const FMA_SHAPES: [FmaShape; 11] = [
    fma([128, 128], [8, 16], 8, 2),
    fma([256, 64], [16, 8], 8, 2),
    fma([128, 64], [8, 8], 16, 3),
    fma([64, 64], [8, 4], 16, 3),
    fma([32, 64], [4, 4], 32, 3),
    fma([32, 32], [2, 4], 64, 3),
    fma([16, 16], [1, 2], 64, 3),
    fma([16, 128], [4, 4], 32, 3),
    fma([4, 64], [1, 2], 64, 4),
    fma([32, 32], [4, 4], 16, 10),
    fma([32, 16], [4, 2], 32, 8),
];

const fn hopper(tile: [u32; 2], resident: u32) -> TensorShape {
    TensorShape { tile, engine: Engine::Hopper { resident, paired: false } }
}

const fn portable(tile: [u32; 2], grid: [u32; 2], depth: u32, resident: u32) -> TensorShape {
    TensorShape { tile, engine: Engine::Portable(Warps { grid, depth, resident }) }
}

const fn doubles(tile: [u32; 2], grid: [u32; 2], depth: u32, resident: u32) -> DoublesShape {
    DoublesShape { tile, warps: Warps { grid, depth, resident } }
}

pub(super) const TENSOR_SHAPES: [TensorShape; 15] = [
    hopper([128, 256], 1),
    hopper([128, 192], 1),
    hopper([128, 128], 1),
    hopper([128, 64], 1),
    hopper([64, 128], 1),
    hopper([64, 64], 1),
    hopper([64, 128], 2),
    hopper([64, 64], 2),
    portable([128, 256], [2, 4], 64, 1),
    portable([128, 256], [2, 4], 32, 1),
    portable([128, 128], [2, 4], 64, 1),
    portable([128, 128], [2, 4], 32, 1),
    portable([128, 128], [4, 4], 32, 1),
    portable([128, 64], [2, 2], 32, 2),
    portable([64, 64], [2, 2], 32, 2),
];

/// Wider ones would leave the loaders too few registers for a whole step.
pub(super) const DIRECT_TILES: [[u32; 2]; 3] = [[64, 128], [128, 64], [64, 64]];

pub(super) const DOUBLES_SHAPES: [DoublesShape; 10] = [
    doubles([128, 128], [2, 4], 16, 1),
    doubles([128, 128], [2, 4], 8, 1),
    doubles([128, 64], [4, 2], 16, 1),
    doubles([128, 64], [2, 2], 16, 2),
    doubles([64, 64], [2, 2], 16, 3),
    doubles([64, 64], [2, 2], 8, 3),
    doubles([32, 64], [2, 2], 16, 4),
    doubles([32, 32], [2, 2], 16, 5),
    doubles([16, 64], [1, 4], 16, 5),
    doubles([16, 16], [1, 1], 16, 10),
];

impl FmaShape {
    pub(super) fn suits(&self, target: &Target, dtype: DType, many_segments: bool) -> bool {
        // Doubles take twice the registers, for sums and for staged operands alike.
        let fits_registers = dtype != DType::F64 || (self.each[0] * self.each[1] <= 32 && self.depth <= 32);
        fits_registers && self.shared_bytes(dtype, many_segments) <= target.shared_bytes
    }

    /// Whether it is for products with few rows, and those with few columns are transposed to suit it.
    pub(super) fn is_thin(&self) -> bool {
        self.tile[0] * 2 <= self.tile[1] && self.tile[0] < 64
    }

    /// Whether outputs of `m`×`n` are better transposed, since that spares much padding.
    pub(super) fn transposes(&self, m: usize, n: usize) -> bool {
        let upright = tile_count(self.tile, m, n);
        self.is_thin() && tile_count(self.tile, n, m) < upright - upright / 8
    }
}

impl TensorShape {
    pub(super) fn suits(&self, target: &Target, encoding: Encoding) -> bool {
        match self.engine {
            // Three accumulators of 256 columns would take 384 registers.
            Engine::Hopper { resident: 1, .. } => target.warpgroup_mma && encoding.planes() * self.tile[1] <= 256,
            // Without packing, even the thinnest products gain from tensor cores.
            Engine::Hopper { .. } => target.warpgroup_mma && self.maps(encoding),
            Engine::Portable(warps) => encoding.is_possible(target) && warps.suit(self.tile, encoding, target),
        }
    }
}

impl Encoding {
    pub(super) fn is_possible(self, target: &Target) -> bool {
        let has_type = target.matrix.instructions.iter().any(|each| each.input.stored() == self.element());
        // With no guard, nothing would make up for flushed subnormals.
        has_type && (self.guarded().is_some() || !bound::flushes(target))
    }

    /// Whether its products beat the FMA units, by the published rates and with a margin for packing.
    pub(super) fn pays(self, target: &Target) -> bool {
        10 * target.rates.matrix_f16 >= 13 * self.products() * target.rates.fma_f32
    }
}

impl fmt::Display for FmaShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}x{}-t{}", self.tile[0], self.tile[1], self.depth, self.threads())
    }
}

impl fmt::Display for TensorShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.tile[0], self.tile[1])?;
        match self.engine {
            Engine::Hopper { resident: 1, .. } => Ok(()),
            Engine::Hopper { resident, .. } => write!(f, "-r{resident}"),
            Engine::Portable(warps) => write!(f, "{warps}"),
        }
    }
}

impl fmt::Display for Warps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "x{}-w{}", self.depth, self.count())
    }
}

impl fmt::Display for DoublesShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}{}", self.tile[0], self.tile[1], self.warps)
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if matches!(self, Engine::Hopper { .. }) { "hopper" } else { "portable" })
    }
}
