//! The ways to compute a product, and the order of summation that each has.

use std::fmt;

use ulpine_kernel::Target;

use super::super::SEGMENT;
use super::direct::DirectShape;
use super::doubles::DoublesShape;
use super::fma::FmaShape;
use super::layout::{Encoding, STEP};
use super::tiling::{Engine, TensorShape};
use crate::Precision;

/// How an output's terms are rounded and added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Order {
    Ieee,
    Refined,
    /// As `Ieee`, with segments of another length.
    Chains {
        len: usize,
    },
    Strands(u32),
    Tensor {
        encoding: Encoding,
        segment_steps: usize,
    },
    Direct {
        parts: u32,
        segment_steps: usize,
    },
}

/// One way to compute a product. `apart` gives each segment of K its own blocks, and merges their sums afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Plan {
    Chains {
        apart: bool,
    },
    Dots,
    Patches,
    Fma {
        shape: FmaShape,
        apart: bool,
    },
    /// `chain` is the length of a segment.
    Doubles {
        shape: DoublesShape,
        chain: usize,
        apart: bool,
    },
    Vectors {
        strands: u32,
    },
    Tensor {
        encoding: Encoding,
        shape: TensorShape,
        segment_steps: usize,
        apart: bool,
    },
    /// Its segments are apart whenever there are several.
    Direct {
        shape: DirectShape,
        segment_steps: usize,
    },
}

impl Plan {
    pub(super) fn order(&self) -> Order {
        match *self {
            Plan::Dots | Plan::Fma { shape: FmaShape { refined: true, .. }, .. } => Order::Refined,
            Plan::Chains { .. } | Plan::Patches | Plan::Fma { .. } | Plan::Doubles { chain: SEGMENT, .. } => {
                Order::Ieee
            }
            Plan::Doubles { chain, .. } => Order::Chains { len: chain },
            Plan::Vectors { strands } => Order::Strands(strands),
            Plan::Tensor { encoding, segment_steps, .. } => Order::Tensor { encoding, segment_steps },
            Plan::Direct { shape, segment_steps } => Order::Direct { parts: shape.parts, segment_steps },
        }
    }

    pub(super) fn precision(&self) -> Precision {
        match self.order() {
            Order::Ieee | Order::Chains { .. } => Precision::Ieee,
            Order::Refined | Order::Strands(_) | Order::Direct { parts: 3, .. } => Precision::Fp32,
            Order::Direct { .. } => Precision::Tf32,
            Order::Tensor { encoding, .. } => encoding.guarded().unwrap_or(Precision::Fp32),
        }
    }

    /// Whether the target has something better. Such a plan runs only when it is forced, or wins a tuning.
    pub(super) fn is_spare(&self, target: &Target) -> bool {
        matches!(*self, Plan::Tensor { encoding, shape: TensorShape { engine: Engine::Portable(_), .. }, .. }
            if target.warpgroup_mma || !encoding.pays(target))
    }

    /// The rows of a tall product that each tile takes, or 1 if it has no tiles. Thin ones take it transposed.
    pub(super) fn rows_in_tile(&self) -> usize {
        (match *self {
            Plan::Chains { .. } | Plan::Dots | Plan::Patches | Plan::Vectors { .. } => 1,
            Plan::Fma { shape, .. } => shape.tile[usize::from(shape.is_thin())],
            Plan::Doubles { shape, .. } => shape.tile[usize::from(shape.is_thin())],
            Plan::Tensor { shape: TensorShape { tile, .. }, .. }
            | Plan::Direct { shape: DirectShape { tile, .. }, .. } => tile[0],
        }) as usize
    }

    /// The sums that it keeps for each output.
    pub(super) fn sums(&self) -> usize {
        if self.order() == Order::Refined { 2 } else { 1 }
    }

    /// The segments of `k` that are summed apart, if they are.
    pub(super) fn layers(&self, k: usize) -> Option<usize> {
        match *self {
            Plan::Dots | Plan::Patches | Plan::Vectors { .. } => None,
            Plan::Doubles { chain, apart, .. } => apart.then(|| k.div_ceil(chain)),
            Plan::Direct { segment_steps, .. } => {
                Some(k.div_ceil(segment_steps * STEP as usize)).filter(|count| *count > 1)
            }
            Plan::Chains { apart } | Plan::Fma { apart, .. } => apart.then(|| k.div_ceil(SEGMENT)),
            Plan::Tensor { segment_steps, apart, .. } => apart.then(|| k.div_ceil(segment_steps * STEP as usize)),
        }
    }
}

/// The names are stored in tuning files.
impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let split = |apart| if apart { "-split" } else { "" };
        match *self {
            Plan::Chains { apart } => write!(f, "chains{}", split(apart)),
            Plan::Fma { shape, apart } => {
                write!(f, "{}-{shape}{}", if shape.refined { "refined" } else { "fma" }, split(apart))
            }
            Plan::Doubles { shape, chain, apart: true } => write!(f, "doubles-{shape}-split{chain}"),
            Plan::Doubles { shape, chain, .. } => {
                write!(f, "doubles-{shape}{}", if chain == SEGMENT { "" } else { "-whole" })
            }
            Plan::Vectors { .. } => f.write_str("vectors"),
            Plan::Direct { shape, segment_steps } => {
                write!(
                    f,
                    "direct{}-{}x{}x{}",
                    shape.products(),
                    shape.tile[0],
                    shape.tile[1],
                    segment_steps * STEP as usize
                )
            }
            Plan::Patches => f.write_str("patches"),
            Plan::Dots => f.write_str("refined-dots"),
            Plan::Tensor { encoding, shape, segment_steps, apart } => {
                write!(f, "{}{}-{shape}", shape.engine, encoding.products())?;
                if apart { write!(f, "-split{}", segment_steps * STEP as usize) } else { Ok(()) }
            }
        }
    }
}
