//! Element types, and matrices as a pointer with strides.

use fearless_simd::{Simd, SimdFloatElement};
use half::{bf16, f16};

use crate::simd::{Half, narrow_halves, widen_halves};

/// A type that matrices are stored in.
pub(super) trait Stored: Copy + Default + Send + Sync + 'static {
    /// The type that products are summed in.
    type Sum: Sum;
    /// Whether this is its own [`Self::Sum`], so that kernels can read it where it lies.
    const IS_SUM: bool = size_of::<Self>() == size_of::<Self::Sum>();

    fn widen(self) -> Self::Sum;
    fn widen_slice(simd: impl Simd, source: &[Self], target: &mut [Self::Sum]);
    fn narrow_slice(simd: impl Simd, source: &[Self::Sum], target: &mut [Self]);
}

/// A type that products are summed in.
pub(super) trait Sum: SimdFloatElement + Stored<Sum = Self> {
    fn fma(self, factor: Self, addend: Self) -> Self;
}

macro_rules! full_width {
    ($($type:ty),*) => {$(
        impl Stored for $type {
            type Sum = Self;

            #[inline(always)]
            fn widen(self) -> Self {
                self
            }
            #[inline(always)]
            fn widen_slice(_: impl Simd, source: &[Self], target: &mut [Self]) {
                target.copy_from_slice(source);
            }
            #[inline(always)]
            fn narrow_slice(_: impl Simd, source: &[Self], target: &mut [Self]) {
                target.copy_from_slice(source);
            }
        }

        impl Sum for $type {
            #[inline(always)]
            fn fma(self, factor: Self, addend: Self) -> Self {
                self.mul_add(factor, addend)
            }
        }
    )*};
}
full_width!(f32, f64);

macro_rules! half_width {
    ($($type:ty),*) => {$(
        impl Stored for $type {
            type Sum = f32;

            #[inline(always)]
            fn widen(self) -> f32 {
                Half::widen(self)
            }
            #[inline(always)]
            fn widen_slice(simd: impl Simd, source: &[Self], target: &mut [f32]) {
                // SAFETY: both slices have that length.
                unsafe { widen_halves(simd, source[..target.len()].as_ptr(), target.as_mut_ptr(), target.len()) }
            }
            #[inline(always)]
            fn narrow_slice(simd: impl Simd, source: &[f32], target: &mut [Self]) {
                // SAFETY: both slices have that length.
                unsafe { narrow_halves(simd, source[..target.len()].as_ptr(), target.as_mut_ptr(), target.len()) }
            }
        }
    )*};
}
half_width!(f16, bf16);

/// A batch of matrices: the address of the first element, and strides in elements.
#[derive(Clone, Copy, Debug)]
pub(super) struct Matrix<E> {
    pub(super) pointer: *mut E,
    pub(super) batch_stride: isize,
    pub(super) row_stride: isize,
    pub(super) column_stride: isize,
}

// SAFETY: this is only an address; whoever reads or writes through it answers for races.
unsafe impl<E> Send for Matrix<E> {}
// SAFETY: as for `Send`.
unsafe impl<E> Sync for Matrix<E> {}

impl<E: Copy> Matrix<E> {
    #[inline(always)]
    pub(super) fn row_major(pointer: *mut E, row_stride: usize) -> Self {
        Self { pointer, batch_stride: 0, row_stride: row_stride as isize, column_stride: 1 }
    }

    #[inline(always)]
    pub(super) fn at(self, row: usize, column: usize) -> *mut E {
        self.pointer.wrapping_offset(row as isize * self.row_stride + column as isize * self.column_stride)
    }

    /// The part whose first element is at `row` and `column`.
    #[inline(always)]
    pub(super) fn starting_at(self, row: usize, column: usize) -> Self {
        Self { pointer: self.at(row, column), ..self }
    }

    #[inline(always)]
    pub(super) fn in_batch(self, index: usize) -> Self {
        Self { pointer: self.pointer.wrapping_offset(index as isize * self.batch_stride), ..self }
    }

    pub(super) fn transposed(self) -> Self {
        Self { row_stride: self.column_stride, column_stride: self.row_stride, ..self }
    }

    #[inline(always)]
    pub(super) fn cast<T>(self) -> Matrix<T> {
        let Self { pointer, batch_stride, row_stride, column_stride } = self;
        Matrix { pointer: pointer.cast(), batch_stride, row_stride, column_stride }
    }
}
