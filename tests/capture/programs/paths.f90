module physics
contains
  subroutine relax(a, n)
    real(8) a(n)
    !$omp parallel do num_threads(2)
    do i = 1, n
      do k = 1, 200
        a(i) = sin(a(i)) + 1
      end do
    end do
    call inner
  contains
    subroutine inner
      do i = 1, 100 * n
        a(1) = cos(a(1))
      end do
    end subroutine
  end subroutine
end module

subroutine advance(a, n)
  use physics
  real(8) a(n)
  call relax(a, n)
  a(1) = 0
end

program weather
  real(8) :: a(10000) = 1
  call advance(a, 10000)
end
