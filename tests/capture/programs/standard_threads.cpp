// The C++ library's threads and locks, and markers from C++.
#include <condition_variable>
#include <iostream>
#include <mutex>
#include <shared_mutex>
#include <simspt.h>
#include <thread>

static std::mutex mutex;
static std::shared_mutex table;
static std::condition_variable changed;
static int turn;

__attribute__((noinline)) static void play(int side)
{
    for (int round = 0; round < 5; round++) {
        std::unique_lock<std::mutex> lock(mutex);
        changed.wait(lock, [side] { return turn % 2 == side; });
        std::shared_lock<std::shared_mutex> reading(table);
        simspt_point(side ? "pong" : "ping");
        turn++;
        changed.notify_all();
    }
}

int main()
{
    std::thread other(play, 1);
    play(0);
    other.join();
    std::cout << turn << std::endl;
}
