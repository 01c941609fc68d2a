//! Groups of parameters that the matmul kernels share. Each `declare` has a `push` that matches it.

use ulpine_kernel::prelude::*;

use super::super::product::{Matrices, Product};
use crate::device::Args;

/// The type that products of `dtype` are summed in.
pub(super) fn sum_type(dtype: DType) -> DType {
    if dtype == DType::F64 { DType::F64 } else { DType::F32 }
}

/// A constant of the float type `dtype`.
#[track_caller]
pub(super) fn float(dtype: DType, value: f32) -> Val<Untyped> {
    constant(value).cast_to(dtype)
}

/// Elements of `dtype` in the widest access that the kernels make: four, or 16 bytes.
pub(super) fn vector_width(dtype: DType) -> u32 {
    (16 / dtype.size() as u32).min(4)
}

impl Matrices {
    /// Whether every run of `width` columns that starts at a multiple of `width` is one aligned access.
    pub(super) fn has_aligned_rows(&self, dtype: DType, width: u32) -> bool {
        let width = i64::from(width);
        self.column_stride == 1
            && self.row_stride % width == 0
            && self.batch_stride % width == 0
            && self.address.is_multiple_of(width as u64 * dtype.size() as u64)
    }

    /// Whether walking along a row stays closer in memory than walking down a column.
    pub(super) fn runs_along_rows(&self) -> bool {
        self.row_stride == 0 || (self.column_stride != 0 && self.column_stride.abs() <= self.row_stride.abs())
    }
}

/// [`Matrices`] inside a kernel.
#[derive(Clone, Copy)]
pub(super) struct MatricesParam {
    pub first: Global<Untyped>,
    pub batch_stride: Val<i64>,
    pub row_stride: Val<i64>,
    pub column_stride: Val<i64>,
}

impl MatricesParam {
    pub(super) fn declare(name: &'static str, dtype: DType) -> Self {
        MatricesParam {
            first: pointer_param_of(name, dtype),
            batch_stride: param("batch_stride"),
            row_stride: param("row_stride"),
            column_stride: param("column_stride"),
        }
    }

    pub(super) fn push(matrices: &Matrices, args: &mut Args) {
        args.pointer(matrices.address).value(matrices.batch_stride).value(matrices.row_stride);
        args.value(matrices.column_stride);
    }

    pub(super) fn at(&self, batch: Val<u32>, row: Val<u32>, column: Val<u32>) -> Global<Untyped> {
        let [batch, row, column] = [batch, row, column].map(Val::cast::<i64>);
        self.first.at(batch * self.batch_stride + row * self.row_stride + column * self.column_stride)
    }
}

/// An operand as lines of K values: A's rows, or B's columns.
#[derive(Clone, Copy)]
pub(super) struct Lines {
    /// A line is a row of these.
    pub matrices: MatricesParam,
    /// Whether the operand can be read in vectors along its closer axis.
    pub aligned: Val<bool>,
}

impl Lines {
    pub(super) fn declare(name: &'static str, dtype: DType) -> Self {
        Lines { matrices: MatricesParam::declare(name, dtype), aligned: param("aligned") }
    }

    pub(super) fn push(lines: &Matrices, dtype: DType, args: &mut Args) {
        MatricesParam::push(lines, args);
        let closer = if lines.runs_along_rows() { *lines } else { lines.transposed() };
        args.value(closer.has_aligned_rows(dtype, vector_width(dtype)));
    }

    pub(super) fn line_stride(&self) -> Val<i64> {
        self.matrices.row_stride
    }

    pub(super) fn k_stride(&self) -> Val<i64> {
        self.matrices.column_stride
    }

    pub(super) fn at(&self, batch: Val<u32>, line: Val<u32>, k: Val<i64>) -> Global<Untyped> {
        self.matrices.at(batch, line, constant(0)).at(k * self.k_stride())
    }
}

/// Both operands as they lie in the caller's memory.
#[derive(Clone, Copy)]
pub(super) struct Operands {
    pub a: Lines,
    pub b: Lines,
    pub k: Val<i64>,
}

impl Operands {
    pub(super) fn declare(dtype: DType) -> Self {
        Operands { a: Lines::declare("a", dtype), b: Lines::declare("b", dtype), k: param("k") }
    }

    pub(super) fn push(product: &Product, args: &mut Args) {
        Lines::push(&product.a, product.dtype, args);
        Lines::push(&product.b.transposed(), product.dtype, args);
        args.value(product.k as i64);
    }

    /// For A and then B, whether neighbours along K are closer in memory than neighbouring lines.
    pub(super) fn run_along_k(product: &Product) -> [bool; 2] {
        [product.a.runs_along_rows(), product.b.transposed().runs_along_rows()]
    }
}

/// The least or greatest of some values, in four chains, since in one each comparison would wait for the last.
pub(super) fn extreme<T>(values: impl Iterator<Item = Val<T>>, pick: fn(Val<T>, Val<T>) -> Val<T>) -> Val<T> {
    let mut chains = Vec::new();
    for (i, value) in values.enumerate() {
        if i < 4 { chains.push(value) } else { chains[i % 4] = pick(chains[i % 4], value) }
    }
    chains[1..].iter().copied().fold(chains[0], pick)
}
