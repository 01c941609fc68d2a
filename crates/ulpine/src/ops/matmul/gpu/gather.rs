//! Copying a strided operand before the product, where that saves more time than it takes. No bit changes.

use std::borrow::Cow;

use super::GpuCall;
use super::plan::Plan;
use crate::array::RawArray;
use crate::ops::copy::copied;
use crate::{Device, Error, Layout, Result};

/// With fewer rows in all, padding costs less than a launch.
const MANY_ROWS: usize = 4096;
/// Beside a copy of A there are only 16 MB to pack it in. Up to this K, those hold enough rows to fill the card.
const MOST_PACKED_K: usize = 512;

impl GpuCall<'_> {
    /// Replaces A or B by a copy that runs along K with no gaps, if the plan gains by that and there is memory for it.
    ///
    /// `device` has the call's stream. `rows_in_product` gives the rows of each product that the call would be cut into,
    /// from the layouts of those operands.
    pub(in crate::ops::matmul) fn gather(
        &mut self,
        operands: &mut [Cow<RawArray>; 2],
        device: &Device,
        rows_in_product: impl Fn([&RawArray; 2]) -> usize,
    ) -> Result<()> {
        let side = match self.plan {
            Plan::Vectors { .. } if self.request.gathers_vectors() => 1 - self.request.matrix_side(),
            _ if self.gains_by_stacking([&operands[0], &operands[1]], rows_in_product)? => 0,
            _ => return Ok(()),
        };
        let operand = &mut operands[side];
        // The product keeps at least half of the budget, so that it is not cut into tiny panels.
        if operand.layout.len().saturating_mul(operand.dtype.size()) <= self.scratch_budget / 2 {
            match along_k(operand, side, device) {
                Err(Error::OutOfMemory(_)) => {}
                copy => (self.gathered_values, *operand) = (operand.layout.len(), Cow::Owned(copy?)),
            }
        }
        Ok(())
    }

    pub(super) fn gathered_bytes(&self) -> usize {
        self.gathered_values * self.request.dtype.size()
    }

    /// A batch that shares one B is planned as one tall product. This is whether A's strides alone prevent that, so that
    /// each of its many matrices would get tiles that are at least half padding.
    fn gains_by_stacking(
        &self,
        [a, b]: [&RawArray; 2],
        rows_in_product: impl Fn([&RawArray; 2]) -> usize,
    ) -> Result<bool> {
        let extent = self.request.extent;
        let is_padded = a.layout.rank() > 2
            && extent.batch == 1
            && extent.m >= MANY_ROWS
            && (extent.k <= MOST_PACKED_K || !matches!(self.plan, Plan::Tensor { .. }))
            && 2 * rows_in_product([a, b]) <= self.plan.rows_in_tile();
        Ok(is_padded && rows_in_product([&a.rearranged(Layout::row_major(a.shape())?, 0), b]) >= MANY_ROWS)
    }
}

/// A copy of A (side 0) or B that is contiguous along K.
fn along_k(operand: &RawArray, side: usize, device: &Device) -> Result<RawArray> {
    let rank = operand.layout.rank();
    let mut order = Vec::from_iter(0..rank);
    order.swap(rank.saturating_sub(1 + side), rank - 1);
    let turned = |array: &RawArray| array.layout.permuted(&order).map(|layout| array.rearranged(layout, 0));
    turned(&copied(&turned(operand)?, device)?)
}
