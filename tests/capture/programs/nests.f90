subroutine smooth(a, b, n)
  integer :: n, i, j
  real :: a(n, n), b(n, n)
  do j = 2, n - 1 ! depth 1
    do i = 2, n - 1 ! depth 2
      a(i, j) = b(i - 1, j) + b(i + 1, j)
      a(i, j) = a(i, j) * b(i, j)
    end do
  end do
end subroutine

program nests
end program
