//! Shapes and strides.

use std::ops::Range;

use smallvec::SmallVec;

use crate::error::ensure;
use crate::{Error, Result};

/// A shape, and for each axis the signed distance in elements between neighbours.
///
/// Its element count and every offset that it can reach are below 2^59, so arithmetic on them cannot overflow.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    shape: SmallVec<[usize; 4]>,
    strides: SmallVec<[i64; 4]>,
}

const MAX_ELEMENTS: u64 = 1 << 59;
/// More elements than any memory holds.
const MAX_UNUSED_STRIDE: u64 = 1 << 48;

impl Layout {
    /// The most axes that an array may have, as in NumPy.
    pub const MAX_RANK: usize = 64;

    /// A layout with any strides: 0 repeats an element, and a negative one walks backwards.
    pub fn new(shape: &[usize], strides: &[i64]) -> Result<Layout> {
        ensure!(
            shape.len() == strides.len(),
            Value,
            "shape {shape:?} has strides {strides:?}; expected one for each axis"
        );
        ensure!(
            shape.len() <= Self::MAX_RANK,
            Value,
            "found {} axes; expected at most {}",
            shape.len(),
            Self::MAX_RANK
        );
        let (mut count, mut reach) = (1u64, 0u64);
        for (size, stride) in shape.iter().zip(strides) {
            count = count.saturating_mul(*size.max(&1) as u64);
            reach = reach.saturating_add(stride.unsigned_abs().saturating_mul(size.saturating_sub(1) as u64));
        }
        ensure!(count.max(reach) < MAX_ELEMENTS, Value, "shape {shape:?} reaches 2^59 elements; expected fewer");
        // Nothing bounds the stride of an axis that is never stepped along, yet operations do arithmetic on it.
        let tamed = |(size, stride): (&usize, &i64)| {
            if *size <= 1 && stride.unsigned_abs() > MAX_UNUSED_STRIDE { 0 } else { *stride }
        };
        Ok(Layout { shape: SmallVec::from_slice(shape), strides: shape.iter().zip(strides).map(tamed).collect() })
    }

    /// The layout in which the last axis is contiguous.
    pub fn row_major(shape: &[usize]) -> Result<Layout> {
        let mut strides = SmallVec::<[i64; 4]>::from_elem(1, shape.len());
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(shape[axis].max(1).try_into().unwrap_or(i64::MAX));
        }
        Layout::new(shape, &strides)
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The stride of each axis, in elements.
    pub fn strides(&self) -> &[i64] {
        &self.strides
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether some axis has size 0.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// Each axis's size and stride.
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, i64)> + ExactSizeIterator + Clone {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// Whether the elements lie in row-major order with no gaps.
    pub fn is_row_major(&self) -> bool {
        let packed = |next, (size, stride)| (size == 1 || stride == next).then(|| next * size as i64);
        self.is_empty() || self.axes().rev().try_fold(1, packed).is_some()
    }

    /// The offsets from the first element's that lie between the lowest element and the highest.
    pub fn span(&self) -> Range<i64> {
        if self.is_empty() {
            return 0..0;
        }
        let reaches = self.axes().map(|(size, stride)| (size as i64 - 1) * stride);
        reaches.fold(0..1, |span, reach| span.start + reach.min(0)..span.end + reach.max(0))
    }

    /// Whether no two indices can share an element. Axes that interleave count as sharing.
    pub fn is_injective(&self) -> bool {
        let mut axes: SmallVec<[_; 4]> = self.axes().filter(|(size, _)| *size > 1).collect();
        axes.sort_unstable_by_key(|(_, stride)| stride.abs());
        let clear = |reach, (size, stride): (usize, i64)| {
            (stride.abs() > reach).then(|| reach + stride.abs() * (size as i64 - 1))
        };
        self.is_empty() || axes.into_iter().try_fold(0, clear).is_some()
    }

    /// The same elements with the axes in reverse order.
    pub fn transposed(&self) -> Layout {
        let (shape, strides) = self.axes().rev().unzip();
        Layout { shape, strides }
    }

    /// The same elements with axis `order[i]` as axis `i`.
    pub fn permuted(&self, order: &[usize]) -> Result<Layout> {
        let is_permutation = order.len() == self.rank() && (0..self.rank()).all(|axis| order.contains(&axis));
        ensure!(is_permutation, Value, "`order` is {order:?}; expected each axis below {} once", self.rank());
        let (shape, strides) = order.iter().map(|&axis| (self.shape[axis], self.strides[axis])).unzip();
        Ok(Layout { shape, strides })
    }

    /// The same elements repeated to fill `shape`, by NumPy's rules.
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<Layout> {
        let refused = || Error::Value(format!("shape {:?} does not broadcast to {shape:?}", self.shape()));
        let added = shape.len().checked_sub(self.rank()).ok_or_else(refused)?;
        let mut strides = SmallVec::<[i64; 4]>::from_elem(0, added);
        for ((size, stride), wanted) in self.axes().zip(&shape[added..]) {
            strides.push(match size {
                _ if size == *wanted => stride,
                1 => 0,
                _ => return Err(refused()),
            });
        }
        Layout::new(shape, &strides)
    }

    /// The shape that both shapes broadcast to, by NumPy's rules, if there is one.
    pub fn common_shape(first: &[usize], second: &[usize]) -> Option<SmallVec<[usize; 4]>> {
        let from_end = |shape: &[usize], i| shape.iter().rev().nth(i).copied().unwrap_or(1);
        let common = |i| match (from_end(first, i), from_end(second, i)) {
            (1, size) | (size, 1) => Some(size),
            (one, other) => (one == other).then_some(one),
        };
        (0..first.len().max(second.len())).rev().map(common).collect()
    }

    /// Every `step`th element of `range` along `axis`, from its end if `step` is negative; and the first one's offset.
    pub fn sliced(&self, axis: usize, range: Range<usize>, step: i64) -> Result<(Layout, i64)> {
        ensure!(axis < self.rank(), Index, "`axis` is {axis}; expected less than {}", self.rank());
        let (size, stride) = (self.shape[axis], self.strides[axis]);
        ensure!(
            range.start <= range.end && range.end <= size,
            Index,
            "`range` is {range:?}; expected one inside 0..{size}"
        );
        ensure!(step != 0, Value, "`step` is 0; expected a positive or negative number");
        let mut layout = self.clone();
        layout.shape[axis] = range.len().div_ceil(step.unsigned_abs() as usize);
        if layout.shape[axis] > 1 {
            layout.strides[axis] *= step;
        }
        let first = if step > 0 { range.start } else { range.end.saturating_sub(1) };
        let offset = if layout.is_empty() { 0 } else { first as i64 * stride };
        Ok((layout, offset))
    }
}
