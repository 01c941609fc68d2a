//! From NumPy's shapes to plain batches of matrices.

use smallvec::SmallVec;

use super::tail::{TAIL_ARRAYS, Tail};
use crate::array::RawArray;
use crate::error::ensure;
use crate::{DType, Error, Layout, Result};

/// A batch of matrices on a device. Strides count elements, and are 0 along an axis of size 0 or 1.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Matrices {
    pub address: u64,
    pub batch_stride: i64,
    pub row_stride: i64,
    pub column_stride: i64,
}

impl Matrices {
    pub(crate) fn transposed(self) -> Matrices {
        Matrices { row_stride: self.column_stride, column_stride: self.row_stride, ..self }
    }

    /// The matrices from this batch, row and column on.
    pub(super) fn starting_at(self, first: [usize; 3], dtype: DType) -> Matrices {
        let [batch, row, column] = first.map(|index| index as i64);
        let elements = batch * self.batch_stride + row * self.row_stride + column * self.column_stride;
        Matrices { address: self.address.wrapping_add_signed(elements * dtype.size() as i64), ..self }
    }
}

/// `C = fma(alpha, A·B, beta·C) + bias` for each of `batch` products of `m`×`k` by `k`×`n`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Product {
    pub dtype: DType,
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub a: Matrices,
    pub b: Matrices,
    pub c: Matrices,
    pub bias: Option<Matrices>,
    pub alpha: f64,
    pub beta: f64,
    pub tail: Option<Tail>,
}

impl Product {
    pub(crate) fn extent(&self) -> Extent {
        Extent { batch: self.batch, m: self.m, n: self.n, k: self.k }
    }

    /// The same outputs as `Cᵀ = Bᵀ·Aᵀ`, which has the same bits.
    pub(crate) fn transposed(&self) -> Product {
        let (a, b, c) = (self.b.transposed(), self.a.transposed(), self.c.transposed());
        Product {
            m: self.n,
            n: self.m,
            a,
            b,
            c,
            bias: self.bias.map(Matrices::transposed),
            tail: self.tail.map(Tail::transposed),
            ..*self
        }
    }

    /// The outputs from `first` on, at most `size` along each of the batch, the rows and the columns.
    pub(crate) fn part(&self, first: [usize; 3], size: [usize; 3]) -> Product {
        let moved = |x: Matrices, first| x.starting_at(first, self.dtype);
        let [batch, row, column] = first;
        Product {
            batch: size[0].min(self.batch - batch),
            m: size[1].min(self.m - row),
            n: size[2].min(self.n - column),
            a: moved(self.a, [batch, row, 0]),
            b: moved(self.b, [batch, 0, column]),
            c: moved(self.c, first),
            bias: self.bias.map(|bias| moved(bias, first)),
            tail: self.tail.map(|tail| tail.starting_at(first)),
            ..*self
        }
    }
}

/// The size of a call, from its shapes alone. A batch that shares one B counts as more rows of A.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Extent {
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

impl Extent {
    pub(crate) fn single(m: usize, n: usize, k: usize) -> Extent {
        Extent { batch: 1, m, n, k }
    }

    pub(crate) fn outputs(&self) -> usize {
        self.batch * self.m * self.n
    }

    /// All the rows of A, and all the columns of B.
    pub(crate) fn lines(&self) -> [f64; 2] {
        [self.m, self.n].map(|lines| self.batch as f64 * lines as f64)
    }
}

/// The shapes of one call, by NumPy's rules: a 1-D operand is a row of A or a column of B, and leading axes broadcast.
pub(super) struct Shapes {
    /// The result's: the leading axes, and then those of `m` and `n` that it has.
    result: SmallVec<[usize; 4]>,
    /// `None` where the operand is a vector, so that the result lacks the axis.
    m: Option<usize>,
    n: Option<usize>,
    k: usize,
    shares_b: bool,
}

/// A, B, C, the bias and a tail's arrays.
const ARRAYS: usize = 4 + TAIL_ARRAYS;

/// A leading axis, with its stride in each array.
#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    strides: [i64; ARRAYS],
}

impl Axis {
    const SINGLE: Axis = Axis { size: 1, strides: [0; ARRAYS] };

    fn continues(&self, inner: &Axis) -> bool {
        self.strides == inner.strides.map(|stride| stride * inner.size as i64)
    }
}

/// An array as a stack of matrices.
#[derive(Clone, Copy)]
struct Stack<'a> {
    array: &'a RawArray,
    /// How many of its axes come before the matrices'.
    leading: usize,
    row_stride: i64,
    column_stride: i64,
}

impl<'a> Stack<'a> {
    /// The array has an axis for each of `last` that is `Some`, unless it is broadcast along that.
    #[inline]
    fn of(array: &'a RawArray, last: [Option<usize>; 2]) -> Self {
        let mut leading = array.layout.rank();
        let mut take = |size: Option<usize>| {
            if size.is_none() || leading == 0 {
                return 0;
            }
            leading -= 1;
            stride_along(array, leading)
        };
        let (column_stride, row_stride) = (take(last[1]), take(last[0]));
        Stack { array, leading, row_stride, column_stride }
    }

    /// Along the leading axis that has `inner` others after it.
    #[inline]
    fn leading_stride(&self, inner: usize) -> i64 {
        self.leading.checked_sub(inner + 1).map_or(0, |axis| stride_along(self.array, axis))
    }
}

#[inline]
fn stride_along(array: &RawArray, axis: usize) -> i64 {
    if array.shape()[axis] <= 1 { 0 } else { array.layout.strides()[axis] }
}

impl Shapes {
    #[inline(always)]
    pub(super) fn of(a: &[usize], b: &[usize]) -> Result<Shapes> {
        let scalar =
            |name| Error::Value(format!("`{name}` is a scalar; expected a vector, a matrix or a batch of matrices"));
        let (a_batch, m, k) = match a {
            [] => return Err(scalar("a")),
            [k] => (&a[..0], None, *k),
            [batch @ .., m, k] => (batch, Some(*m), *k),
        };
        let (b_batch, rows, n) = match b {
            [] => return Err(scalar("b")),
            [k] => (&b[..0], *k, None),
            [batch @ .., k, n] => (batch, *k, Some(*n)),
        };
        ensure!(rows == k, Value, "`b` has shape {b:?}, with {rows} rows; expected {k}, since `a` has shape {a:?}");
        let mut result = Layout::common_shape(a_batch, b_batch).ok_or_else(|| {
            Error::Value(format!(
                "`a` has shape {a:?} and `b` has {b:?}; expected leading axes that broadcast together"
            ))
        })?;
        for size in [m, n].into_iter().flatten() {
            result.push(size);
        }
        Layout::require_countable(&result)?;
        Ok(Shapes { result, m, n, k, shares_b: b_batch.iter().all(|size| *size == 1) })
    }

    fn batch(&self) -> &[usize] {
        &self.result[..self.result.len() - usize::from(self.m.is_some()) - usize::from(self.n.is_some())]
    }

    /// An empty axis counts as 1, so that an empty product can be planned like any other.
    pub(super) fn extent(&self) -> Extent {
        let [batch, m, n] =
            [self.batch().iter().product(), self.m.unwrap_or(1), self.n.unwrap_or(1)].map(|size: usize| size.max(1));
        if self.shares_b { Extent::single(batch * m, n, self.k) } else { Extent { batch, m, n, k: self.k } }
    }

    pub(super) fn result(&self) -> &[usize] {
        &self.result
    }

    /// Each array as a stack, the leading axes that cannot be merged further, and the rows.
    #[inline(always)]
    fn merged<'a>(
        &self,
        [a, b, c]: [&'a RawArray; 3],
        bias: Option<&'a RawArray>,
        tail: Option<Tail<&'a RawArray>>,
    ) -> ([Stack<'a>; ARRAYS], SmallVec<[Axis; 2]>, Axis) {
        let (k, outputs) = (Some(self.k), [self.m, self.n]);
        let mut stacks = [Stack::of(c, outputs); ARRAYS];
        (stacks[0], stacks[1]) = (Stack::of(a, [self.m, k]), Stack::of(b, [k, self.n]));
        let of_tail = tail.iter().flat_map(|tail| tail.arrays);
        for (stack, array) in stacks[3..].iter_mut().zip(std::iter::once(bias).chain(of_tail)) {
            *stack = array.map_or(*stack, |array| Stack::of(array, outputs));
        }

        let mut axes = SmallVec::<[Axis; 2]>::new();
        for (inner, &size) in self.batch().iter().rev().enumerate().rev().filter(|(_, size)| **size > 1) {
            let axis = Axis { size, strides: std::array::from_fn(|i| stacks[i].leading_stride(inner)) };
            match axes.last_mut() {
                Some(outer) if outer.continues(&axis) => *outer = Axis { size: outer.size * size, ..axis },
                _ => axes.push(axis),
            }
        }
        // A batch that shares one B is more rows of A, as in a linear layer.
        let mut rows = Axis { size: self.m.unwrap_or(1), strides: std::array::from_fn(|i| stacks[i].row_stride) };
        rows.strides[1] = 0;
        if let Some(axis) =
            axes.last().copied().filter(|axis| axis.strides[1] == 0 && (rows.size == 1 || axis.continues(&rows)))
        {
            rows =
                Axis { size: axis.size * rows.size, strides: if rows.size == 1 { axis.strides } else { rows.strides } };
            axes.pop();
        }
        rows.strides[1] = stacks[1].row_stride;
        (stacks, axes, rows)
    }

    /// The `m` of the products that [`for_each_product`](Self::for_each_product) makes of these arrays.
    pub(super) fn rows_in_product(
        &self,
        arrays: [&RawArray; 3],
        bias: Option<&RawArray>,
        tail: Option<Tail<&RawArray>>,
    ) -> usize {
        let (_, _, rows) = self.merged(arrays, bias, tail);
        rows.size
    }

    /// Calls `run` on batches that together cover the result: one, unless the leading axes cannot be merged.
    ///
    /// The arrays have these shapes, and the bias and the tail's arrays broadcast to the result's.
    pub(super) fn for_each_product(
        &self,
        [a, b, c]: [&RawArray; 3],
        bias: Option<&RawArray>,
        tail: Option<Tail<&RawArray>>,
        [alpha, beta]: [f64; 2],
        mut run: impl FnMut(&Product) -> Result<()>,
    ) -> Result<()> {
        if c.layout.is_empty() {
            return Ok(());
        }
        let (stacks, mut axes, rows) = self.merged([a, b, c], bias, tail);
        let longest = (0..axes.len()).max_by_key(|&i| axes[i].size);
        let batch = longest.map_or(Axis::SINGLE, |i| axes.remove(i));

        for mut index in 0..axes.iter().map(|axis| axis.size).product() {
            let mut offsets = [0; ARRAYS];
            for axis in &axes {
                (0..ARRAYS).for_each(|i| offsets[i] += (index % axis.size) as i64 * axis.strides[i]);
                index /= axis.size;
            }
            let matrices = |i: usize| Matrices {
                address: stacks[i].array.address_of(offsets[i]),
                batch_stride: batch.strides[i],
                row_stride: rows.strides[i],
                column_stride: stacks[i].column_stride,
            };
            let (dtype, n, bias) = (c.dtype, self.n.unwrap_or(1), bias.map(|_| matrices(3)));
            let (a, b, c) = (matrices(0), matrices(1), matrices(2));
            let tail = tail.map(|tail| tail.map(|index, _| matrices(4 + index)));
            run(&Product { dtype, batch: batch.size, m: rows.size, n, k: self.k, a, b, c, bias, alpha, beta, tail })?;
        }
        Ok(())
    }
}
