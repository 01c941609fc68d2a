//! Two operands on the host, with the references for their product.

use ndarray::{Array2, ArrayView2, Axis};
use ulpine::{Determinism, Device, Explanation, Matmul};

use super::promise::{Bound, Expected, is_kept};
use super::runs::{Run, each_kernel};
use crate::support::{Placed, Placement, Random, Real};
use crate::{Checked, Context, Stop, check};

/// m, n and k.
pub(super) type Size = [usize; 3];

/// Each size with its name as a case's parameter.
pub(super) fn labelled<const N: usize>(sizes: [Size; N]) -> [(String, Size); N] {
    sizes.map(|[m, n, k]| (format!("{m}x{n}x{k}"), [m, n, k]))
}

/// A matrix whose entries `entry` makes from their row and column, in row-major order.
pub(super) fn matrix<T: Real>(rows: usize, columns: usize, mut entry: impl FnMut(usize, usize) -> f64) -> Array2<T> {
    Array2::from_shape_fn((rows, columns), |(row, column)| T::nearest(entry(row, column)))
}

pub(super) struct Problem<T = f32> {
    pub a: Array2<T>,
    pub b: Array2<T>,
    pub expected: Array2<Expected<T>>,
}

impl<T: Real> Problem<T> {
    pub(super) fn new(a: Array2<T>, b: Array2<T>) -> Self {
        let widened = |lines: ArrayView2<T>| -> Vec<Vec<f64>> {
            lines.outer_iter().map(|line| line.iter().map(|value| value.widened()).collect()).collect()
        };
        let (rows, columns) = (widened(a.view()), widened(b.t()));
        let expected = Array2::from_shape_fn((a.nrows(), b.ncols()), |(i, j)| Expected::of(&rows[i], &columns[j]));
        Problem { a, b, expected }
    }

    /// Normal data. A large one repeats its rows and columns at random, so that every output has a cheap reference.
    pub(super) fn normal(seed: u64, [m, n, k]: Size) -> Self {
        const DISTINCT: usize = 48;
        let random = &mut Random::new(seed);
        let a = matrix(m.min(DISTINCT), k, |_, _| random.normal());
        Problem::new(a, matrix(k, n.min(DISTINCT), |_, _| random.normal())).repeated(m, n)
    }

    /// A problem of `m` rows and `n` columns: this one's, and then a random choice of them again.
    pub(super) fn repeated(&self, m: usize, n: usize) -> Self {
        let random = &mut Random::new(0);
        let mut choose = |len, own| (0..len).map(|i| if i < own { i } else { random.below(own) }).collect::<Vec<_>>();
        self.part(&choose(m, self.a.nrows()), &choose(n, self.b.ncols()))
    }

    /// The problem of these rows of A and these columns of B.
    pub(super) fn part(&self, rows: &[usize], columns: &[usize]) -> Self {
        let expected =
            Array2::from_shape_fn((rows.len(), columns.len()), |(i, j)| self.expected[(rows[i], columns[j])]);
        Problem { a: self.a.select(Axis(0), rows), b: self.b.select(Axis(1), columns), expected }
    }

    pub(super) fn size(&self) -> Size {
        [self.a.nrows(), self.b.ncols(), self.a.ncols()]
    }

    pub(super) fn place(&self, device: &Device, [a, b]: [Placement; 2]) -> Checked<[Placed<T>; 2]> {
        Ok([Placed::new(device, self.a.view(), a)?, Placed::new(device, self.b.view(), b)?])
    }

    /// Checks that `found`, in row-major order, keeps the promise of the precision that it was computed at.
    pub(super) fn judge(&self, found: &[T], how: &Explanation) -> Checked {
        let ([m, n, k], precision) = (self.size(), how.precision);
        check!(found.len() == m * n, "found {} outputs; expected {}", found.len(), m * n);
        let bound = Bound::of_run::<T>(how, k);
        let outputs = found.iter().zip(self.expected.indexed_iter());
        let mut broken = outputs.filter(|(found, (_, expected))| !is_kept(**found, expected, bound));
        broken.next().map_or(Ok(()), |(found, (place, expected))| {
            let Expected { ieee, exact, .. } = expected;
            let or = bound.map(|bound| format!(", or {exact:?} within {:.3e}", bound.tolerance(expected)));
            Err(Stop::failed(format_args!(
                "{m}x{n}x{k} by `{}` at {precision}: output {place:?} is {found:?}; expected {ieee:?}{}; {} are wrong",
                how.kernel,
                or.unwrap_or_default(),
                1 + broken.count()
            )))
        })
    }

    /// Runs every kernel of `levels` with A, B and the output placed as given, and judges each result.
    pub(super) fn verify_placed(
        &self,
        context: &Context,
        levels: &[Determinism],
        [a, b, out]: [Placement; 3],
    ) -> Checked<Vec<Run<T>>> {
        let ([a, b], [m, n, _]) = (self.place(&context.device, [a, b])?, self.size());
        let new_output = || Placed::poisoned(&context.device, &[m, n], out);
        let runs = each_kernel(context, levels, &Matmul::new(), &a.view(), &b.view(), new_output)?;
        runs.iter().try_for_each(|run| self.judge(&run.values, &run.how))?;
        Ok(runs)
    }

    /// Runs every kernel on row-major arrays, and judges each result.
    pub(super) fn verify(&self, context: &Context) -> Checked<Vec<Run<T>>> {
        self.verify_placed(context, &Determinism::ALL, [Placement::RowMajor; 3])
    }

    /// The judged result of the kernel that the library itself picks at `level`.
    pub(super) fn solve(&self, device: &Device, level: Determinism) -> Checked<Run<T>> {
        let ([a, b], [m, n, _]) = (self.place(device, [Placement::RowMajor; 2])?, self.size());
        let out = Placed::poisoned(device, &[m, n], Placement::RowMajor)?;
        let run = Run::of(&Matmul::new().determinism(level), &a.view(), &b.view(), out)?;
        self.judge(&run.values, &run.how).map(|()| run)
    }
}
