//! Element types, and matrices as a pointer with strides.

use fearless_simd::prelude::*;
use half::{bf16, f16};

use crate::ops::copy::{Grid, copy_rectangle};
use crate::simd::{Level, Summed};

/// The widest vector of the sums of `E`.
pub(super) type Vector<S, E> = <<E as Stored>::Sum as SimdFloatElement>::Native<S>;

/// A type that matrices are stored in.
pub(super) trait Stored: Summed<<Self as Stored>::Sum> + Default + 'static {
    /// The type that products are summed in.
    type Sum: Sum;
    /// Whether this is its own [`Self::Sum`], so that kernels can read it where it lies.
    const IS_SUM: bool = size_of::<Self>() == size_of::<Self::Sum>();
}

/// A type that products are summed in.
pub(super) trait Sum: SimdFloatElement + Stored<Sum = Self> {}

impl Sum for f32 {}
impl Sum for f64 {}

macro_rules! stored {
    ($($type:ty: $sum:ty),*) => {$(
        impl Stored for $type {
            type Sum = $sum;
        }
    )*};
}
stored!(f32: f32, f64: f64, f16: f32, bf16: f32);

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

    #[inline(always)]
    pub(super) fn transposed(self) -> Self {
        Self { row_stride: self.column_stride, column_stride: self.row_stride, ..self }
    }

    #[inline(always)]
    pub(super) fn cast<T>(self) -> Matrix<T> {
        let Self { pointer, batch_stride, row_stride, column_stride } = self;
        Matrix { pointer: pointer.cast(), batch_stride, row_stride, column_stride }
    }
}

impl<E: Stored> Matrix<E> {
    /// [`Summed::load`] from the start of the first row, whatever its stride.
    ///
    /// # Safety
    /// Those elements are readable, and there is at least one.
    #[inline(always)]
    pub(super) unsafe fn load<S: Simd>(self, simd: S, count: usize) -> Vector<S, E> {
        // SAFETY: no path reads past column `count - 1`, or more columns than a vector has lanes.
        unsafe {
            if self.column_stride == 1 {
                return E::load(simd, self.pointer, count);
            }
            let mut sums = Vector::<S, E>::splat(simd, (*self.pointer).widen());
            if self.column_stride != 0 {
                for lane in 1..Vector::<S, E>::LEN {
                    sums[lane] = (*self.at(0, lane.min(count - 1))).widen();
                }
            }
            sums
        }
    }

    /// # Safety
    /// That many rows and columns are readable in `source` and writable here, and the two do not overlap.
    pub(super) unsafe fn copy_from(self, level: Level, source: Self, size: [usize; 2]) {
        let [to, from] =
            [self, source].map(|x| Grid { pointer: x.pointer.cast(), strides: [x.row_stride, x.column_stride] });
        // SAFETY: the grids have the matrices' elements.
        unsafe { copy_rectangle(level, size_of::<E>(), to, from, size) }
    }
}
